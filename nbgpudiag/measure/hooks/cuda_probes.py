"""The probes on copies to the GPU, and on calls that wait for it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from threading import get_ident
from typing import Any

import torch

from nbgpudiag.measure.hooks.detail import DetailProbes
from nbgpudiag.measure.hooks.probe import ProbeFactory
from nbgpudiag.measure.hooks.tensor_method import CallSite, TensorMethod
from nbgpudiag.measure.sampling.thread_frames import current_frames
from nbgpudiag.measure.steps.module_call import Args, Kwargs
from nbgpudiag.measure.timing.phase_tracker import BACKWARD, SYNC, TRANSFER, Invocation
from nbgpudiag.runtime import cuda, user_code

COPYING_METHODS = ("to", "cuda", "copy_")
SYNCHRONIZING_METHODS = ("item", "cpu", "tolist", "nonzero", "__bool__", "__float__", "__int__", "__repr__")
# The calls a step, from one site, that leave marks. A batch's tensors are often all copied by one line of a library.
PROBED_SYNCS = 16
PROBED_COPIES = 64
SMALL_COPY_BYTES = 1 << 16  # CUDA makes copies up to this size without blocking, pinned or not

_NO_GRAPH_TASK = -1


class CudaProbes:
    """Puts the tracker in the `transfer` or `sync` state for the length of such a call."""

    def __init__(self, factory: ProbeFactory, details: DetailProbes) -> None:
        self._factory = factory
        self._details = details
        self._dispatcher = factory.dispatcher
        self._tracker = factory.dispatcher.tracker

    def replacements(self) -> Iterator[tuple[Any, str, Any]]:
        """Each probe, after the owner and the name of the attribute that it replaces."""
        probe = partial(TensorMethod, after=self._after_call, factory=self._factory, details=self._details)
        for name in COPYING_METHODS:
            before = partial(self._before_copy, name)
            yield torch.Tensor, name, probe(name, before, probed_calls=PROBED_COPIES, on_gpu_only=False)
        for name in SYNCHRONIZING_METHODS:
            before = partial(self._before_sync, name)
            yield torch.Tensor, name, probe(name, before, probed_calls=PROBED_SYNCS, on_gpu_only=True)
        before = partial(self._before_sync, "synchronize", None)
        for owner, name in (cuda.SYNCHRONIZE, (torch.cuda.Stream, "synchronize"), (torch.cuda.Event, "synchronize")):
            yield owner, name, self._factory.around(getattr(owner, name), before, self._after_call)
        owner, name = cuda.EMPTY_CACHE
        before = partial(self._before_sync, "empty_cache", None)
        yield owner, name, self._factory.around(getattr(owner, name), before, self._after_call)

    def _before_sync(self, name: str, site: CallSite | None, *_: Any) -> str | None:
        return self._enter(SYNC, name, site)

    def _before_copy(self, name: str, site: CallSite, args: Args, kwargs: Kwargs) -> str | None:
        tensor = args[0]
        target = args[1] if len(args) > 1 else kwargs.get("device")
        if name == "copy_":  # its receiver is the target
            tensor, target = target, tensor
        if type(tensor) is not torch.Tensor:
            return None
        device_type = "cuda" if name == "cuda" else _device_type(target)
        if tensor.is_cuda and device_type == "cpu":
            return self._enter(SYNC, name, site)
        if not tensor.is_cuda and device_type == "cuda":
            if self._dispatcher.sequence_watch.active:
                self._dispatcher.sequence_watch.before_copy(tensor)
            by_position = any(argument is True for argument in args)
            non_blocking = by_position or kwargs.get("non_blocking") is True
            return self._enter(TRANSFER, name, site, tensor, non_blocking)
        return None

    def _enter(
        self,
        state: str,
        name: str,
        site: CallSite | None,
        copied: torch.Tensor | None = None,
        non_blocking: bool = False,
    ) -> str | None:
        """Returns the state to go back to."""
        dispatcher = self._dispatcher
        tracker = self._tracker
        if dispatcher.fast_path.active or tracker.state in (SYNC, TRANSFER):
            return None
        if get_ident() != dispatcher.thread and not self._is_in_hook():
            return None
        if tracker.marks is None:
            return tracker.enter(state)
        call = _describe_call(self._calling_line(), name, copied, non_blocking)
        if site:
            site.state = state
            site.call = call
        return tracker.enter(state, call)

    def _is_in_hook(self) -> bool:
        """Whether this is autograd's thread. The training thread then waits for it, and leaves the tracker alone."""
        tracker = self._tracker
        in_backward = tracker.state == BACKWARD and torch._C._current_graph_task_id() != _NO_GRAPH_TASK
        return in_backward and torch.cuda.current_device() == tracker.gpu_index  # each GPU has a thread of its own

    def _calling_line(self) -> user_code.Line | None:
        """A library's hook has no line of the user's, and is given the one that started the backward pass."""
        line = user_code.user_line(sys._getframe())
        if line is None and get_ident() != self._dispatcher.thread:
            return user_code.user_line(current_frames().get(self._dispatcher.thread))
        return line

    def _after_call(self, previous_state: str, _: Any) -> None:
        self._tracker.enter(previous_state)


def _describe_call(
    line: user_code.Line | None, name: str, copied: torch.Tensor | None, non_blocking: bool
) -> Invocation:
    if copied is None:
        return Invocation(line, name)
    size = copied.numel() * copied.element_size()
    pageable = size > SMALL_COPY_BYTES and copied.layout == torch.strided and not copied.is_pinned()
    return Invocation(line, name, size, pageable, non_blocking)


def _device_type(target: Any) -> str | None:
    """The type of device that the first argument of `Tensor.to` names, or None if it names none."""
    if isinstance(target, str):
        return target.partition(":")[0]
    if isinstance(target, torch.Tensor):
        return target.device.type
    if isinstance(target, torch.device):
        return target.type
    if isinstance(target, int):
        return "cuda"
    return None
