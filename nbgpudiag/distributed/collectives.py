"""The `communication` phase. Owns the private API of `torch.distributed`. It only watches: no collective is added."""

from __future__ import annotations

import socket
import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist

from nbgpudiag.measure.steps.dispatch import Args, Dispatcher, Kwargs
from nbgpudiag.measure.timing.phase_tracker import BACKWARD, COMMUNICATION
from nbgpudiag.record.model import RankId
from nbgpudiag.runtime.guard import guarded
from nbgpudiag.runtime.patches import Patches

# The group's methods are patched, not `dist.all_reduce` and its like: programs import those by name, and Dynamo
# knows them by identity. The names differ between versions of PyTorch.
_COLLECTIVES = (
    *("allreduce", "allgather", "_allgather", "all_gather", "alltoall", "all_to_all", "reduce", "_reduce_scatter"),
    *("barrier", "monitored_barrier", "broadcast", "gather", "scatter", "send", "recv"),
)
Wrap = Callable[[Any, str, Callable[..., Any], Callable[..., None]], None]


def membership() -> RankId | None:
    """This process's place, if it is one of several ranks."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    return RankId(dist.get_rank(), dist.get_world_size(), socket.gethostname())


def on_group_change(patches: Patches, listener: Callable[[], None]) -> None:
    """Call `listener` whenever the default process group has been made or destroyed."""
    if dist.is_available():
        update = dist.distributed_c10d._update_default_pg

        def updated(group: Any) -> None:
            update(group)
            listener()

        patches.set(dist.distributed_c10d, "_update_default_pg", updated)


class Collectives:
    """Collectives that Python calls are timed directly.

    DistributedDataParallel waits for its gradients inside `backward`, in a callback that autograd runs once the
    last gradient is computed. Callbacks run in the order queued, so one queued at the graph's root runs just before.
    """

    def __init__(self, loop: Dispatcher, on_error: Callable[[Exception], None]) -> None:
        self._loop, self._clock = loop, loop.clock
        self._at_root = guarded(self._queue_callback, on_error)
        self._at_end = guarded(self._gradients_computed, on_error)

    def install(self, wrap: Wrap) -> None:
        for name in [name for name in vars(dist.ProcessGroup) if name.startswith(_COLLECTIVES)]:
            wrap(dist.ProcessGroup, name, self._before_call, self._loop.after_call)
        wrap(dist.Work, "wait", self._before_call, self._loop.after_call)
        wrap(dist, "_broadcast_coalesced", self._before_call, self._loop.after_call)  # buffers, in each forward pass
        wrap(torch.autograd, "_engine_run_backward", self._before_backward, lambda hook, _: hook.remove())

    def _before_call(self, *_: Any) -> str | None:
        if get_ident() != self._loop.thread or self._clock.state == COMMUNICATION:
            return None
        return self._clock.enter(COMMUNICATION)

    def _before_backward(self, args: Args, kwargs: Kwargs) -> Any:
        compiled = getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)
        root = getattr(next(iter(args[0]), None), "grad_fn", None)
        nested = get_ident() != self._loop.thread or self._clock.state == BACKWARD  # as under checkpointing
        if root is None or compiled or nested or not kwargs.get("accumulate_grad"):
            return None
        return root.register_prehook(self._at_root)

    def _queue_callback(self, _: Any) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._at_end)

    def _gradients_computed(self) -> None:
        """On a GPU this runs on autograd's thread, while the training thread waits for it."""
        if self._clock.state == BACKWARD:
            self._clock.enter(COMMUNICATION)
