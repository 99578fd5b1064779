"""Whether and how far DataLoader workers can help: making a batch, weighed against sending it between processes."""

from __future__ import annotations

from typing import NamedTuple

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.supply import MIN_UNQUEUED_SHARE, loader_effort, restart_idle_s
from nbgpudiag.record.model import Loader
from nbgpudiag.record.totals import whole

MIN_WORKER_GAIN = 1.1  # a smaller estimate is within the error of the figures below

# Measured with PyTorch 2 on an AMD EPYC virtual machine. Each tensor becomes a file in shared memory, whose handle the
# loop has to fetch from the worker over a socket.
MESSAGE_S = 1.5e-4  # on each side, for a batch without tensors
SEND_TENSOR_S = 3.5e-4
RECEIVE_TENSOR_S = 5e-4
SHARED_BYTES_PER_S = 1e9  # filling fresh shared memory
WORKER_START_S = 0.04  # forking a process that has PyTorch loaded, and ending it
USUAL_TENSORS = 2  # inputs and labels, where the batch's were not counted


class HandOver(NamedTuple):
    """What passing one batch from a worker to the loop costs each of them."""

    sending_s: float
    receiving_s: float


class _BatchTimes(NamedTuple):
    """The seconds that belong to one batch of a loader."""

    loop_s: float  # as measured, from one batch to the next
    rest_s: float  # of that, all but the wait for the batch
    rest_cpu_s: float  # of that, what the loop needs a core for
    computing_s: float  # making the batch, on a core
    waiting_s: float  # making the batch, in I/O


def hand_over(loader: Loader | None) -> HandOver:
    """Return the cost of passing on one of this loader's batches, or for None a typical small batch."""
    tensors = USUAL_TENSORS if loader is None or loader.batch_tensors is None else loader.batch_tensors
    batch_bytes = 0 if loader is None or loader.batch_bytes is None else loader.batch_bytes
    return HandOver(
        sending_s=MESSAGE_S + tensors * SEND_TENSOR_S + batch_bytes / SHARED_BYTES_PER_S,
        receiving_s=MESSAGE_S + tensors * RECEIVE_TENSOR_S,
    )


def worker_gain(context: Context, loader: Loader, count: int) -> float | None:
    """Return how many times as fast the loop would be if `loader` had `count` workers, which may be none.

    It is under 1 where sending a batch costs more than making it. None if the making was not measured.
    """
    times = _batch_times(context, loader)
    if times is None:
        return None
    cores = context.record.machine.cores or 1
    before_s = _period_s(times, loader, loader.num_workers, cores)
    after_s = _period_s(times, loader, count, cores)
    if loader.passes > 1 and not loader.persistent_workers:
        added_workers = max(0, count - loader.num_workers)
        after_s += added_workers * WORKER_START_S * loader.passes / loader.batches
    gain = before_s / after_s
    if not times.rest_s:
        return gain
    return min(gain, times.loop_s / times.rest_s)  # no more than the wait can go


def _period_s(times: _BatchTimes, loader: Loader, count: int, cores: float) -> float:
    """Return the time from one batch to the next: that of the loop, the workers or the cores, whichever is longest."""
    making_s = times.computing_s + times.waiting_s
    if not count:
        # Part of the making may hide behind the GPU's work, so the measured time is the better figure.
        return times.rest_s + making_s if loader.num_workers else times.loop_s
    sending_s, receiving_s = hand_over(loader)
    of_loop_s = times.rest_s + receiving_s
    of_workers_s = (making_s + sending_s) / count
    of_cores_s = (times.computing_s + sending_s + times.rest_cpu_s + receiving_s) / cores
    return max(of_loop_s, of_workers_s, of_cores_s)


def _batch_times(context: Context, loader: Loader) -> _BatchTimes | None:
    effort = loader_effort(context, loader)
    if not effort or not effort.batches or not effort.seconds:
        return None
    record = context.record
    loop = context.loop
    all_waits_s = sum(other.wait_s for other in record.loaders)
    if not (loop.steps and loop.seconds and loader.batches and all_waits_s):
        return None

    steady_batches = loader.batches * loop.steps / whole(record).steps
    loop_s = loop.seconds / steady_batches
    gpu_s = context.busy * loop_s if record.on_gpu else 0.0
    wait_share = context.share(context.idle_s("data") - restart_idle_s(context)) * loader.wait_s / all_waits_s
    if not loader.num_workers:  # or else the time lost to other processes would pass for a gain
        loop_s = max(gpu_s, loop_s * max(MIN_UNQUEUED_SHARE, 1 - context.queued_share))
    rest_s = max(gpu_s, loop_s * (1 - wait_share))

    # Workers time every batch. The loop's own thread times only some, and prefers the slow ones.
    batch_s = effort.seconds / effort.batches if loader.num_workers else loader.wait_s / loader.batches
    return _BatchTimes(
        loop_s=loop_s,
        rest_s=rest_s,
        rest_cpu_s=rest_s - gpu_s,
        computing_s=batch_s * effort.cpu_s / effort.seconds,
        waiting_s=batch_s * effort.waiting_s / effort.seconds,
    )
