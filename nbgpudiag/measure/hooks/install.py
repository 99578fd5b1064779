"""Installing and removing all the probes through which the dispatcher hears what PyTorch is doing."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.autograd.profiler import record_function

from nbgpudiag.measure.hooks.cuda_probes import CudaProbes
from nbgpudiag.measure.hooks.detail import DetailProbes
from nbgpudiag.measure.hooks.loader_probes import LoaderProbes
from nbgpudiag.measure.hooks.probe import ProbeFactory
from nbgpudiag.measure.hooks.warning_lines import keep_warnings_lines
from nbgpudiag.measure.steps import module_call
from nbgpudiag.measure.steps.dispatch import Dispatcher
from nbgpudiag.runtime.guard import skipped

RUN_BACKWARD = "_engine_run_backward"  # in torch.autograd. `backward()` and `grad()` both go through it
# The layers that hold most of a model's weights. Each has a `reset_parameters` of its own.
_LARGE_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.Embedding, nn.RNNBase, nn.RNNCellBase)


class Probes:
    """All patches of one measurement."""

    def __init__(self, dispatcher: Dispatcher, on_error: Callable[[Exception], None]) -> None:
        self._dispatcher = dispatcher
        self._details = DetailProbes()
        self.factory = ProbeFactory(dispatcher, on_error)
        self.on_update: Callable[[FrameType], None] = lambda frame: None  # given the frame of an optimizer's step
        self._silent_regions: set[int] = set()  # ids of those that were entered while the detail probes were off
        self.always_detail = False  # which also rules the fast path out

    def install(self) -> None:
        """Everything but the probes for CUDA, which wait until the user's code has set it up."""
        dispatcher = self._dispatcher
        factory = self.factory
        keep_warnings_lines(factory.patches)
        LoaderProbes(factory).install()
        # Swapping fails for a tensor that has a weak reference, as a batch has while it is followed.
        factory.wrap(torch.utils, "swap_tensors", dispatcher.unused_check.stop)

        backward = getattr(torch.autograd, RUN_BACKWARD)
        full_path = factory.around(backward, dispatcher.before_backward, dispatcher.after_backward)
        factory.patches.set(torch.autograd, RUN_BACKWARD, dispatcher.fast_path.wrap_backward(backward, full_path))

        self._add_optimizer_probe("__enter__", dispatcher.before_optimizer_step, dispatcher.before_zero_grad)
        self._add_optimizer_probe("__exit__", dispatcher.after_optimizer_step, dispatcher.after_zero_grad)
        self._install_for_resets()
        module_call.listen(factory.guard(dispatcher.before_forward), factory.guard(dispatcher.after_forward))

    def install_for_cuda(self) -> None:
        for owner, name, probe in CudaProbes(self.factory, self._details).replacements():
            self._details.add(owner, name, probe)

    def switch_detail(self, wanted: bool) -> bool:
        """Switch the detail probes, unless they are needed throughout. Returns whether they are on."""
        self._details.switch(wanted or self.always_detail or self._dispatcher.needs_detail)
        return self._details.on

    def remove(self) -> None:
        """Safe to repeat after an interrupt."""
        self._dispatcher.armed = False
        module_call.stop_listening()
        self._details.remove()
        self.factory.patches.undo()

    def _install_for_resets(self) -> None:
        factory = self.factory
        resets = self._dispatcher.resets
        factory.wrap(torch.optim.Optimizer, "__init__", resets.before_optimizer_is_made)
        factory.wrap(nn.Module, "load_state_dict", resets.before_load)
        factory.wrap(nn.Module, "apply", resets.before_apply, resets.after_apply)
        for layer in _LARGE_LAYERS:
            factory.wrap(layer, "reset_parameters", resets.before_reset)

    @skipped
    def _is_observed(self, region: record_function, is_left: bool) -> bool:
        """A region's end is observed if its start was, since a burst may begin or end within an optimizer's closure."""
        if is_left:
            was_silent = id(region) in self._silent_regions
            self._silent_regions.discard(id(region))
            return not was_silent
        if not self._details.on:
            self._silent_regions.add(id(region))
        return self._details.on

    def _add_optimizer_probe(self, method: str, on_step: Callable[[], None], on_zero_grad: Callable[[], None]) -> None:
        """Optimizers name their calls for the profiler. Dynamo does not guard on that, as it would on their hooks."""
        original = getattr(record_function, method)
        on_step = self.factory.guard(on_step)
        on_zero_grad = self.factory.guard(on_zero_grad)
        on_update = self.factory.guard(self.on_update)
        dispatcher = self._dispatcher
        is_observed = self._is_observed

        @skipped
        def probe(region: Any, *error: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and dispatcher.armed and is_observed(region, bool(error)):
                name = str(region.name)
                if name.startswith("Optimizer.step"):
                    on_step()
                    if not error:  # the region is being entered
                        on_update(sys._getframe(1))
                elif name.startswith("Optimizer."):
                    on_zero_grad()
            return original(region, *error)

        self._details.add(record_function, method, probe)
