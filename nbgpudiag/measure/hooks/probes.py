"""The patches that tell a `Dispatcher` what PyTorch is doing. Each passes everything through unchanged."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.profiler import record_function
from torch.utils.data import dataloader

from nbgpudiag.distributed.collectives import Collectives
from nbgpudiag.measure.data.loader_internals import BASE_ITERATOR, LIBRARIES, NEXT_INDEX_METHOD, SHUTDOWN_METHOD
from nbgpudiag.measure.steps import module_call
from nbgpudiag.measure.steps.dispatch import ENDED, Dispatcher
from nbgpudiag.runtime.guard import guarded, skipped
from nbgpudiag.runtime.patches import InstanceMethod, Patches

_COPIES = ("to", "cuda", "copy_")
_SYNCS = ("item", "cpu", "tolist", "nonzero", "__bool__", "__float__", "__int__", "__repr__")


def _nothing(*_: Any) -> None:
    """For a probe with nothing to do after the call."""


class _CardMethod(InstanceMethod):
    """Leaves CPU tensors alone, of which an optimizer may read thousands a step."""

    @skipped
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if type(instance) is torch.Tensor and instance.is_cuda:
            return self.wrapper.__get__(instance)
        return self._original.__get__(instance, owner)


class Probes:
    # Python 3.13 stops caching a class's attributes for good once the class has been changed 1,000 times.
    _switches_left = 400 if sys.version_info >= (3, 13) else math.inf

    def __init__(self, loop: Dispatcher, on_error: Callable[[Exception], None]) -> None:
        self._loop, self._on_error, self._patches = loop, on_error, Patches()
        self._libraries_left = list(LIBRARIES)
        self._details: list[tuple[Any, str, Any, Any]] = []
        self._detail_patches, self._detail_on, self._always_detail = Patches(), True, False

    def _safe(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return guarded(function, self._on_error)

    def _around(self, original: Any, before: Callable[..., Any], after: Callable[..., None]) -> Callable[..., Any]:
        """`before` gets the arguments. Unless it returns None, `after` gets what it returned, and the result."""
        before, after, loop = self._safe(before), self._safe(after), self._loop

        @functools.wraps(original)
        @skipped
        def probe(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if torch.compiler.is_dynamo_compiling() or not loop.armed or (token := before(args, kwargs)) is None:
                return original(*args, **kwargs)
            result = ENDED
            try:
                result = original(*args, **kwargs)
                return result
            finally:
                after(token, result)

        return probe

    def _wrap(self, owner: Any, name: str, before: Callable[..., Any], after: Callable[..., None]) -> None:
        self._patches.set(owner, name, self._around(getattr(owner, name), before, after))

    def install(self) -> None:
        loop, iterator = self._loop, BASE_ITERATOR
        self._install_for_loaders()
        # Every loader's constructor calls this, so a library that the cell itself imports is noticed in time.
        self._wrap(dataloader.DataLoader, "check_worker_number_rationality", self._install_for_loaders, _nothing)
        self._wrap(dataloader.DataLoader, "__len__", lambda args, _: args[0], loop.loaders.after_len)
        self._wrap(torch.utils, "swap_tensors", loop.before_swap, _nothing)
        fetch, backward = iterator.__next__, vars(torch.autograd)["_engine_run_backward"]
        full = self._around(fetch, loop.before_fetch, loop.after_fetch)
        self._patches.set(iterator, "__next__", loop.cruise.fetching(fetch, full, self._safe(loop.cruise_fetch_failed)))
        full = self._around(backward, loop.before_backward, loop.after_backward)
        self._patches.set(torch.autograd, "_engine_run_backward", loop.cruise.backward(backward, full))
        self._patches.set(iterator, NEXT_INDEX_METHOD, self._counting(getattr(iterator, NEXT_INDEX_METHOD)))
        # Optimizers name their step and zero_grad for the profiler. Unlike their hooks, Dynamo does not guard on that.
        for name, listener in (("__enter__", loop.optimizer_begins), ("__exit__", loop.optimizer_ends)):
            self._add_detail(record_function, name, self._for_optimizers(getattr(record_function, name), listener))
        module_call.listen(self._safe(loop.before_forward), self._safe(loop.after_forward))

    def _install_for_loaders(self, *_: Any) -> None:
        """For each library of loaders that has been imported since the last call."""
        loop = self._loop
        for library in list(self._libraries_left):
            module = sys.modules.get(library.module)
            loader = getattr(module, library.loader, None)
            worker_iterator = getattr(module, library.worker_iterator, None)
            if loader is None or worker_iterator is None:
                continue
            self._libraries_left.remove(library)
            self._wrap(loader, "__iter__", functools.partial(loop.before_pass, library.worker_module), loop.after_pass)
            self._wrap(worker_iterator, SHUTDOWN_METHOD, loop.before_stop, loop.after_stop)
            if "state_dict" in vars(loader):
                before = functools.partial(loop.loaders.before_state_dict, library.worker_module)
                self._wrap(loader, "state_dict", before, loop.loaders.after_state_dict)
            self._patches.set(sys.modules[library.sampler_module], "len", self._watched_len())

    def _watched_len(self) -> Callable[[Any], int]:
        """Stands in for `len` among the stock samplers, which ask the user's data set for its length anyway."""
        remember = self._safe(self._loop.loaders.lengths.remember)

        @skipped
        def probe(sized: Any) -> int:
            __tracebackhide__ = True
            length = len(sized)
            if type(sized) is not list:
                remember(sized, length)
            return length

        return probe

    def _counting(self, original: Any) -> Callable[..., Any]:
        """The sampler's list of rows gives a batch's size, whatever shape the batch has."""
        loop, passes, pass_of = self._loop, self._loop.loaders.passes, self._safe(self._loop.loaders.pass_of)

        @skipped
        def probe(iterator: Any) -> Any:
            rows = original(iterator)
            listed = loop.armed and type(rows) is list and rows and rows[0] is not None
            if listed and (current := passes.get(id(iterator)) or pass_of(iterator)):
                current.sizes.append(len(rows))
            return rows

        return probe

    def _for_optimizers(self, original: Any, listener: Callable[[bool], None]) -> Callable[..., Any]:
        listener, loop = self._safe(listener), self._loop

        @skipped
        def probe(region: Any, *error: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and loop.armed and str(region.name).startswith("Optimizer."):
                listener(region.name.startswith("Optimizer.step"))
            return original(region, *error)

        return probe

    def install_for_cuda(self) -> None:
        loop = self._loop
        for name in _COPIES + _SYNCS:
            original, earlier = getattr(torch.Tensor, name), vars(torch.Tensor).get(name)
            before = functools.partial(loop.before_copy if name in _COPIES else loop.before_sync, name)
            inner = earlier.wrapper if isinstance(earlier, InstanceMethod) else original  # such as a what-if's
            method = InstanceMethod if name in _COPIES else _CardMethod
            self._add_detail(torch.Tensor, name, method(original, self._around(inner, before, loop.after_call)))
        wait = functools.partial(loop.before_sync, "synchronize")
        waits = (torch._C, "_cuda_synchronize"), (torch.cuda.Stream, "synchronize"), (torch.cuda.Event, "synchronize")
        for owner, name in waits:
            self._add_detail(owner, name, self._around(getattr(owner, name), wait, loop.after_call))

    def install_for_ranks(self) -> None:
        self._always_detail = True
        Collectives(self._loop, self._on_error).install(self._wrap)

    def _add_detail(self, owner: Any, name: str, probe: Any) -> None:
        self._details.append((owner, name, vars(owner).get(name), probe))
        if self._detail_on:
            self._detail_patches.set(owner, name, probe)

    def detail(self, wanted: bool) -> bool:
        """Switch the probes on optimizers, copies and synchronizing calls. Returns whether they are on."""
        wanted = wanted or self._always_detail or self._loop.needs_detail or Probes._switches_left <= 0
        if wanted and not self._detail_on:
            Probes._switches_left -= 1
            for owner, name, earlier, probe in self._details:
                if vars(owner).get(name) is earlier:  # or else someone has patched it meanwhile
                    self._detail_patches.set(owner, name, probe)
        elif not wanted:
            self._detail_patches.undo()
        self._detail_on = wanted
        return wanted

    def remove(self) -> None:
        self._loop.armed = False
        self._details.clear()
        module_call.stop_listening()
        self._detail_patches.undo()
        self._patches.undo()
