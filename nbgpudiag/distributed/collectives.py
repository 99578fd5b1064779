"""Timing the `communication` phase. The only module that uses the private API of `torch.distributed`."""

from __future__ import annotations

import socket
import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist

from nbgpudiag.measure.hooks.install import RUN_BACKWARD
from nbgpudiag.measure.hooks.probe import ProbeFactory
from nbgpudiag.measure.sampling.timer import ticks_held_back
from nbgpudiag.measure.steps.module_call import Args, Kwargs
from nbgpudiag.measure.timing.phase_tracker import BACKWARD, COMMUNICATION
from nbgpudiag.record.model import RankId
from nbgpudiag.runtime.patches import Patches

# The group's methods are patched, not `dist.all_reduce` and its like: programs import those by name, and Dynamo
# knows them by identity. The names differ between versions of PyTorch.
_COLLECTIVE_PREFIXES = (
    "allreduce",
    "allgather",
    "_allgather",
    "all_gather",
    "alltoall",
    "all_to_all",
    "reduce",
    "_reduce_scatter",
    "barrier",
    "monitored_barrier",
    "broadcast",
    "gather",
    "scatter",
    "send",
    "recv",
)


def membership() -> RankId | None:
    """This process's rank, or None unless it is one of several."""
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


def protect_rendezvous(patches: Patches) -> None:
    """A rank that waits for rank 0 to start takes a signal for a network error, and in an older PyTorch gives up."""
    rendezvous = sys.modules.get("torch.distributed.rendezvous")
    connect = getattr(rendezvous, "_create_c10d_store", None)
    if connect and sys.platform == "linux":
        patches.set(rendezvous, "_create_c10d_store", ticks_held_back()(connect))


class CollectiveProbes:
    """Times the collectives that the program runs, and adds none of its own.

    Those that Python calls are timed directly. DistributedDataParallel instead waits for its gradients inside
    `backward`, in a callback that autograd runs once the last gradient is computed. Callbacks run in the order
    queued, so ours, which is queued at the graph's root, runs just before that wait.
    """

    def __init__(self, factory: ProbeFactory) -> None:
        self._factory = factory
        self._dispatcher = factory.dispatcher
        self._tracker = factory.dispatcher.tracker
        self._at_root = factory.guard(self._queue_callback)
        self._at_end = factory.guard(self._gradients_computed)

    def install(self) -> None:
        wrap = self._factory.wrap
        for name in list(vars(dist.ProcessGroup)):
            if name.startswith(_COLLECTIVE_PREFIXES):
                wrap(dist.ProcessGroup, name, self._before_call, self._after_call)
        wrap(dist.Work, "wait", self._before_call, self._after_call)
        wrap(dist, "_broadcast_coalesced", self._before_call, self._after_call)  # buffers, in each forward pass
        wrap(torch.autograd, RUN_BACKWARD, self._before_backward, self._after_backward)

    def _before_call(self, *_: Any) -> str | None:
        if get_ident() != self._dispatcher.thread or self._tracker.state == COMMUNICATION:
            return None
        return self._tracker.enter(COMMUNICATION)

    def _after_call(self, previous_state: str, _: Any) -> None:
        self._tracker.enter(previous_state)

    def _before_backward(self, args: Args, kwargs: Kwargs) -> Any:
        """Returns the handle of a hook on the graph's root, if this pass may end in a wait for gradients."""
        is_nested = get_ident() != self._dispatcher.thread or self._tracker.state == BACKWARD  # as under checkpointing
        if is_nested or _autograd_is_compiled() or not kwargs.get("accumulate_grad"):
            return None
        first_loss = next(iter(args[0]), None)
        root = getattr(first_loss, "grad_fn", None)
        if root is None:
            return None
        return root.register_prehook(self._at_root)

    def _after_backward(self, hook: Any, _: Any) -> None:
        hook.remove()

    def _queue_callback(self, _: Any) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._at_end)

    def _gradients_computed(self) -> None:
        """On a GPU this runs on autograd's thread, while the training thread waits for it."""
        if self._tracker.state == BACKWARD:
            self._tracker.enter(COMMUNICATION)


def _autograd_is_compiled() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))
