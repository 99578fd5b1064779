"""Following a few batches to the frozen modules, with a torch function mode and a wrapper around module calls.

The mode is off within a module that is wholly frozen or has no use for the batch, so it sees only the few operations
between them. Whatever it misses has an unknown origin, which can only cost the finding.
"""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any, Literal

import torch

from nbgpudiag.measure.data import batches
from nbgpudiag.measure.data.observing_mode import ObservingMode
from nbgpudiag.measure.frozen import calls, weights
from nbgpudiag.measure.frozen.calls import Conclusion, FrozenCall, ModuleName, ModuleNames
from nbgpudiag.measure.frozen.generators import Generators
from nbgpudiag.measure.frozen.origins import Origin, Origins, Result, name_of
from nbgpudiag.measure.model import dynamo
from nbgpudiag.measure.steps.module_call import Args, Kwargs
from nbgpudiag.measure.timing.cuda_events import Stopwatch
from nbgpudiag.runtime import cuda, function_modes, module_tree, passive, user_code
from nbgpudiag.runtime.guard import guarded, skipped
from nbgpudiag.runtime.patches import Patches

STEPS = 4  # that must be alike. A random crop or noise differs in each, and the median of four ignores a slow one
MAX_BACKWARDS = 24  # allows for a loader that is read some batches ahead, and for two backward passes a step
MAX_EVENTS = 10_000  # operations and calls; bounds the cost to about a quarter of a second

Kind = Literal["frozen", "trained", "mixed", "plain"]  # `plain` has no weights, and is not one of PyTorch's layers
_FOR_THE_LOSS = "num_items_in_batch"  # Hugging Face's models hand this count to every layer, and none reads it
_overrides: Any = torch.overrides


class FrozenTracer(ObservingMode):
    """Watches the thread that calls `start`, until it `is_over`. Call `close` then, or to give up."""

    def __init__(
        self,
        trained: weights.TrainedWeights,
        generators: Generators,
        now: Callable[[], float],
        on_error: Callable[[Exception], None],
        *,
        has_loader: bool,
    ) -> None:
        super().__init__(self._timed(self._prepare_operation), self._timed(self._add_operation), on_error)
        self.cost_s = 0.0
        self._trained = trained
        self._generators = generators
        self._now = now
        self._thread = get_ident()
        self._patches = Patches()
        self._origins = Origins(trained, self._note_draws, has_loader=has_loader)
        self._names = ModuleNames()
        self._kinds: dict[ModuleName, Kind] = {}
        self._versions: dict[ModuleName, weights.WeightVersions] = {}
        self._changed: set[ModuleName] = set()
        self._steps: list[calls.Step] = []
        self._calls: calls.Step = []  # since the last backward pass
        self._backwards = 0
        self._events = 0
        self._draws_at_fetch: object = None
        self._state_before_call: object = None
        self._is_paused = False
        self._before_call = guarded(self._timed(self._begin_call), on_error)
        self._after_call = guarded(self._timed(self._end_call), on_error)
        self._make_way = guarded(self.close, on_error)

    def start(self) -> None:
        self._patches.set(torch.nn.Module, "_call_impl", self._wrap(torch.nn.Module._call_impl))
        dynamo.on_entering_compiled_code(self._patches, self._make_way)  # it would be compiled again for the mode
        _overrides._push_mode(self)

    def close(self) -> bool:
        """Take everything off. Returns False if the mode was not on this thread's stack, as during `backward`."""
        self.is_over = True
        self._patches.undo()
        self._origins.clear()
        return function_modes.leave_stack(self)

    def pause(self) -> bool:
        """Take the mode off until `resume`. Returns whether it was on."""
        modes = _overrides._get_current_function_mode_stack()
        if self not in modes:
            return False
        if self.is_over or len(modes) > 1:  # it could not be put back below the user's own mode
            self.close()
            return False
        _overrides._pop_mode()
        self._is_paused = True
        return True

    def resume(self) -> None:
        self._is_paused = False
        if self.is_over or _overrides._get_current_function_mode_stack():
            self.close()
        else:
            _overrides._push_mode(self)

    def add_batch(self, values: object, source: int) -> None:
        with batches.without_subclass_code():
            self._origins.add_batch(values, source)

    @property
    def can_conclude(self) -> bool:
        """Whether tracing is over, and the GPU has got that far."""
        return self.is_over and all(call.stopwatch.done for step in self._steps for call in step)

    def conclude(self) -> Conclusion | None:
        if len(self._steps) < STEPS:
            return None
        found = calls.conclude(self._steps, self._changed, self._trained)
        tables = self._origins.tables
        return found and found._replace(tables=[table for leaf, table in tables.items() if leaf in found.leaves])

    # Operations

    def _prepare_operation(self, _caller: FrameType, func: Any, args: Args, kwargs: Kwargs) -> Origin | None:
        if get_ident() != self._thread:
            return None
        if func is torch.Tensor.backward or func is torch.autograd.backward:
            self._end_step()
            return None
        return self._origins.of_call(name_of(func), (args, kwargs))

    def _add_operation(
        self, _caller: FrameType, func: Any, args: Args, kwargs: Kwargs, origin: Origin, result: object
    ) -> None:
        self._origins.add_operation(func, (args, kwargs), origin, result)

    def _end_step(self) -> None:
        """Keep the calls on the latest batch. Any before them were an evaluation's."""
        latest = max((call.inputs.batch for call in self._calls if call.inputs.batch), default=None)
        if latest:
            self._steps.append([call for call in self._calls if call.inputs.batch in (latest, None)])
        self._calls = []
        self._origins.end_step()
        self._backwards += 1
        if len(self._steps) >= STEPS or self._backwards >= MAX_BACKWARDS:
            self._changed = {call.name for call in self._steps[-1] if self._has_changed(call)} if self._steps else set()
            self.is_over = True

    def _has_changed(self, call: FrozenCall) -> bool:
        module = call.module()
        if module is None or self._versions[call.name].have_changed():
            return True
        return any(id(weight) in self._origins.written for weight in module_tree.parameters(module))

    # Module calls

    def _wrap(self, original: Any) -> Callable[..., Any]:
        @skipped
        def _call_impl(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if torch.compiler.is_dynamo_compiling():
                return original(module, *args, **kwargs)
            call = self._before_call(module, args, kwargs, sys._getframe(1))
            if not call:
                return original(module, *args, **kwargs)
            result = None
            try:
                result = original(module, *args, **kwargs)
                return result
            finally:
                self._after_call(call, result)

        return _call_impl

    def _begin_call(self, module: torch.nn.Module, args: Args, kwargs: Kwargs, caller: FrameType) -> FrozenCall | bool:
        """Returns a frozen module's call, or else whether the mode was paused."""
        if get_ident() != self._thread:
            return False
        name = self._names.of(module)
        if self._is_paused or not self.pause():
            return False
        inputs = (args, {key: value for key, value in kwargs.items() if key != _FOR_THE_LOSS})
        origin = self._origins.of_call(name, inputs)
        if name not in self._kinds:
            self._kinds[name] = self._kind(module)
        kind = self._kinds[name]
        if kind == "frozen":
            return self._begin_frozen_call(module, name, inputs, origin, caller)
        if origin.batch and kind != "trained" and not _has_fast_path(module):
            self.resume()
            return False
        self._origins.note_reading(inputs, None)
        for result in origin.results:
            result.feeds_trained |= kind != "plain"
        return True

    def _begin_frozen_call(
        self, module: torch.nn.Module, name: ModuleName, inputs: object, origin: Origin, caller: FrameType
    ) -> FrozenCall | bool:
        gpu = _gpu_of(inputs)
        if gpu is not None and cuda.graph_capture_check()():
            self.is_over = True
            return True
        if name not in self._versions:
            self._versions[name] = weights.WeightVersions([module])
        result = Result()
        self._origins.note_reading(inputs, result)
        follows_a_draw = self._draws() != self._draws_at_fetch
        self._state_before_call = self._generators.state()
        line = user_code.user_line(caller)
        return FrozenCall(weakref.ref(module), name, origin, result, line, Stopwatch(gpu, self._now), follows_a_draw)

    def _end_call(self, call: FrozenCall | bool, outputs: object) -> None:
        if isinstance(call, FrozenCall) and not self.is_over:
            call.stopwatch.stop()
            call.draws = self._generators.state() != self._state_before_call
            tensors = list(batches.tensors(outputs))
            call.builds_graph = any(passive.attribute(tensor, "requires_grad") for tensor in tensors)
            if batch := call.inputs.batch:
                call.by_sample = all((batches.shape_of(tensor) or ())[:1] == (batch.samples,) for tensor in tensors)
                self._origins.add_outputs(tensors, call.inputs._replace(results=frozenset({call.result})))
            elif not call.draws:
                self._origins.add_outputs(tensors, call.inputs)
            self._calls.append(call)
        self.resume()

    def _kind(self, module: torch.nn.Module) -> Kind:
        are_trained = {weight in self._trained for weight in module_tree.parameters(module)}
        if len(are_trained) > 1:
            return "mixed"
        if are_trained:
            return "trained" if True in are_trained else "frozen"
        is_stock = all(type(layer).__module__.startswith("torch.nn.") for layer in module_tree.submodules(module))
        return "frozen" if is_stock else "plain"

    def _note_draws(self) -> None:
        self._draws_at_fetch = self._draws()

    def _draws(self) -> object:
        return self._generators.python_state(), self._origins.decisions

    def _count_event(self) -> None:
        """Tracing also ends under a transform of `torch.func`, whose tensors have no memory to tell them by."""
        self._events += 1
        if self._events > MAX_EVENTS or torch._C._functorch.peek_interpreter_stack() is not None:
            self.is_over = True

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with its cost counted, and with neither a mode nor a subclass seeing its own operations."""

        def call(*args: Any) -> Any:
            began = time.perf_counter()
            if not self._is_paused:
                self._count_event()
            with batches.without_subclass_code():
                result = function(*args)
            self.cost_s += time.perf_counter() - began
            return result

        return call


def _has_fast_path(module: torch.nn.Module) -> bool:
    """Under a mode, attention would leave its fast path for inference, and round differently."""
    layers = (torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer, torch.nn.MultiheadAttention)
    return passive.is_a(module, layers) and not passive.attribute(module, "training")


def _gpu_of(inputs: object) -> int | None:
    devices = (passive.attribute(tensor, "device") for tensor in batches.tensors(inputs))
    return next((device.index for device in devices if device.type == "cuda"), None)
