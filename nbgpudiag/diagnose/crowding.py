"""What other processes on the job's cores cost the loop, so that its own code is not blamed for them."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.health import is_mostly_computing
from nbgpudiag.record.model import Loader, Record
from nbgpudiag.record.results import Finding
from nbgpudiag.record.totals import time_weighted_mean
from nbgpudiag.record.vocabulary import FindingKind

MIN_LOST_SHARE = 0.1  # of the loop's time; every shared machine takes a little
HEALTHY_BUSY_SHARE = 0.8  # a GPU that is this busy leaves a gain of 1.25 times at most
# Spinning is taken to be at most this share of the CPU time, since its measure is only an upper bound.
MAX_SPINNING_SHARE = 0.8

# The causes that are the host's work, which takes longer on a crowded machine.
_HOST_CAUSES = (
    FindingKind.LOADER_OVERHEAD,
    FindingKind.SLOW_LOADING,
    FindingKind.WORKER_RESTARTS,
    FindingKind.SYNC_STALL,
    FindingKind.LAUNCH_BOUND,
    FindingKind.PYTHON_LOOP,
    FindingKind.HOST_CODE,
)


def without_effects_of_crowding(context: Context, causes: list[Finding]) -> list[Finding]:
    """Return the causes, without those on the host if other processes may be all that makes them large."""
    if context.record.on_gpu:
        is_excused = explains_idle_gpu(context)
    else:
        # With no GPU everything slows alike, but a few long turns in the queue make the small shares noisy.
        lost = lost_share(context)
        host_share = sum(cause.share or 0.0 for cause in causes if cause.id in _HOST_CAUSES)
        is_small = host_share * (1 - lost) < 1 - HEALTHY_BUSY_SHARE
        is_excused = lost >= MIN_LOST_SHARE and is_small and is_mostly_computing(context)
    if not is_excused:
        return causes
    return [cause for cause in causes if cause.id not in _HOST_CAUSES]


def lost_share(context: Context) -> float:
    """Return the share of the time in which other processes may have held up the training thread or its workers."""
    record = context.record
    if not record.wall_s:
        return 0.0
    # A thread that waits for the GPU spins, and so queues too. But that delays nothing.
    blocked_share = context.share(sum(call.blocked_s for call in record.calls))
    held_up = context.queued_share + (1 - context.queued_share) * spinning_share(context)
    held_up *= 1 - blocked_share
    loader = context.slowest_loader
    if loader:
        held_up = max(held_up, _loading_held_up(context, loader))
    return min(1.0, held_up) * _neighbours_part(record)


def _loading_held_up(context: Context, loader: Loader) -> float:
    """Return the share of the time in which the GPU starved while its batch may have been held up."""
    record = context.record
    effort = loader.effort
    if not effort or not effort.seconds:
        return 0.0
    starved_share = context.share(context.idle_s("data"))
    queued_s = effort.queued_s or 0.0
    if loader.num_workers:
        return min(starved_share, queued_s / loader.num_workers / record.wall_s)
    if not record.on_gpu or not loader.wait_s or record.machine.torch_threads == 1:
        return 0.0
    # With the model on a GPU, PyTorch's other threads do little but copy rows into batches.
    other_threads_share = (record.machine.other_thread_queued_s or 0.0) / loader.wait_s
    spinning = min(other_threads_share, MAX_SPINNING_SHARE * effort.cpu_s / effort.seconds)
    return starved_share * (queued_s / effort.seconds + spinning)


def spinning_share(context: Context, computing: float = 1.0) -> float:
    """Return how much of its unqueued time the training thread may have spun while another of PyTorch's queued.

    That counts as CPU time, and can be several times the real work. `computing` is the share that was CPU time.
    """
    machine = context.record.machine
    unqueued_s = context.record.wall_s * (1 - context.queued_share)
    if (machine.torch_threads or 1) == 1 or not machine.other_thread_queued_s or unqueued_s <= 0:
        return 0.0
    return min(machine.other_thread_queued_s / unqueued_s, MAX_SPINNING_SHARE * computing)


def explains_idle_gpu(context: Context) -> bool:
    """Return whether the GPU could be busy enough for a healthy loop, were it not for other processes."""
    lost = lost_share(context)
    if not context.record.on_gpu or lost < MIN_LOST_SHARE:
        return False
    is_most_of_idle_time = lost >= (1 - context.busy) / 2
    return is_most_of_idle_time and context.busy >= HEALTHY_BUSY_SHARE * (1 - lost)


def cores_used(record: Record) -> float | None:
    """Return how many cores the job and its workers kept busy on average, or None if that was not measured."""
    return time_weighted_mean(record.readings, "cpu_cores")


def _neighbours_part(record: Record) -> float:
    """Return the part of the job's queueing that was behind other processes, and not behind its own.

    A job that queues while it leaves some of its cores unused did not get those cores.
    """
    used = cores_used(record)
    cores = record.machine.cores
    queued_s = record.machine.queued_s or 0.0
    queued_s += record.machine.other_thread_queued_s or 0.0
    for loader in record.loaders:
        if loader.num_workers and loader.effort:
            queued_s += loader.effort.queued_s or 0.0
    if used is None or cores is None or not queued_s:
        return 0.0
    denied_s = max(0.0, cores - used) * record.wall_s
    return min(1.0, denied_s / queued_s)
