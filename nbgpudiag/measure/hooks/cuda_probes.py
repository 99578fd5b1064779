"""The probes on copies to the GPU, and on calls that wait for it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

import torch

from nbgpudiag.measure.hooks.probe import ProbeFactory
from nbgpudiag.measure.sampling.thread_frames import current_frames
from nbgpudiag.measure.steps.module_call import Args, Kwargs
from nbgpudiag.measure.timing.phase_tracker import BACKWARD, SYNC, TRANSFER, Invocation
from nbgpudiag.runtime import cuda, user_code
from nbgpudiag.runtime.guard import skipped
from nbgpudiag.runtime.patches import InstanceMethod

COPYING_METHODS = ("to", "cuda", "copy_")
SYNCHRONIZING_METHODS = ("item", "cpu", "tolist", "nonzero", "__bool__", "__float__", "__int__", "__repr__")
SMALL_COPY_BYTES = 1 << 16  # CUDA makes copies up to this size without blocking, pinned or not

_NO_GRAPH_TASK = -1


class _GpuTensorMethod(InstanceMethod):
    """Leaves CPU tensors alone, of which an optimizer may read thousands a step."""

    @skipped
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if type(instance) is torch.Tensor and instance.is_cuda:
            return self.wrapper.__get__(instance)
        return self._original.__get__(instance, owner)


class CudaProbes:
    """Puts the tracker in the `transfer` or `sync` state for the length of such a call."""

    def __init__(self, factory: ProbeFactory) -> None:
        self._factory = factory
        self._dispatcher = factory.dispatcher
        self._tracker = factory.dispatcher.tracker

    def replacements(self) -> Iterator[tuple[Any, str, Any]]:
        """Each probe, after the owner and the name of the attribute that it replaces."""
        for name in COPYING_METHODS:
            yield torch.Tensor, name, self._tensor_method(name, self._before_copy, InstanceMethod)
        for name in SYNCHRONIZING_METHODS:
            yield torch.Tensor, name, self._tensor_method(name, self._before_sync, _GpuTensorMethod)
        before = functools.partial(self._before_sync, "synchronize")
        for owner, name in (cuda.SYNCHRONIZE, (torch.cuda.Stream, "synchronize"), (torch.cuda.Event, "synchronize")):
            yield owner, name, self._factory.around(getattr(owner, name), before, self._after_call)
        owner, name = cuda.EMPTY_CACHE
        before = functools.partial(self._before_sync, "empty_cache")
        yield owner, name, self._factory.around(getattr(owner, name), before, self._after_call)

    def _tensor_method(self, name: str, before: Callable[..., Any], descriptor: type[InstanceMethod]) -> Any:
        original = getattr(torch.Tensor, name)
        installed = vars(torch.Tensor).get(name)
        inner = installed.wrapper if isinstance(installed, InstanceMethod) else original  # a what-if may have its own
        probe = self._factory.around(inner, functools.partial(before, name), self._after_call)
        return descriptor(original, probe)

    def _before_sync(self, name: str, *_: Any) -> str | None:
        return self._enter(SYNC, name)

    def _before_copy(self, name: str, args: Args, kwargs: Kwargs) -> str | None:
        tensor = args[0]
        target = args[1] if len(args) > 1 else kwargs.get("device")
        if name == "copy_":  # its receiver is the target
            tensor, target = target, tensor
        if type(tensor) is not torch.Tensor:
            return None
        device_type = "cuda" if name == "cuda" else _device_type(target)
        if tensor.is_cuda and device_type == "cpu":
            return self._enter(SYNC, name)
        if not tensor.is_cuda and device_type == "cuda":
            if self._dispatcher.sequence_watch.active:
                self._dispatcher.sequence_watch.before_copy(tensor)
            by_position = any(argument is True for argument in args)
            non_blocking = by_position or kwargs.get("non_blocking") is True
            return self._enter(TRANSFER, name, tensor, non_blocking)
        return None

    def _enter(
        self, state: str, name: str, copied: torch.Tensor | None = None, non_blocking: bool = False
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
        return tracker.enter(state, _describe_call(self._calling_line(), name, copied, non_blocking))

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
