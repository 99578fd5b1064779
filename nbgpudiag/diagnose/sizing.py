"""Sizing a what-if from a record: the workers and the batch that would fit, and the time before the loop."""

from __future__ import annotations

import math

from nbgpudiag.diagnose import limits
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.memory_cause import USABLE_MEMORY_SHARE, ran_out
from nbgpudiag.diagnose.supply import loader_effort, waiting_share
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Record
from nbgpudiag.record.totals import main_stage, steady, whole


def preamble_s(record: Record) -> float:
    """Return how long the cell ran before its steady loop, or 0 if it has none."""
    stage = main_stage(record)
    if stage == "warm-up":
        return 0.0
    return next(span.start_s for span in record.spans if span.stage == stage)


def batch_size_of(record: Record) -> int:
    """Return the main loader's batch size, or else the samples counted in a step; 0 if neither is known."""
    loader = main_loader(record)
    if loader and loader.batch_size:
        return loader.batch_size
    totals = whole(record)
    if not totals.steps:
        return 0
    return round(totals.samples / totals.steps)


def most_workers(record: Record, local: bool = False) -> int:
    """Return how many workers the main loader can use, or 0 with no loader.

    That is what the cores and memory allow. It is more as far as that loader waits for storage, unless the data
    will be `local`.
    """
    loader = main_loader(record)
    if loader is None:
        return 0
    waiting = 0.0
    if not local and steady(record).seconds:
        waiting = waiting_share(loader_effort(Context(record), loader)) or 0.0
    return limits.useful_workers(record.machine, loader, waiting)


def larger_batch(record: Record, most_times: int = 4) -> int | None:
    """Return the batch size doubled as often as memory, the data and `most_times` allow; None if not even once."""
    times = min(most_times, _times_batch_fits_gpu(record))
    loader = main_loader(record)
    if loader and loader.length:
        times = min(times, loader.length)
    batch_size = batch_size_of(record)
    if not batch_size or times < 2:
        return None
    doublings = int(math.log2(times))
    return batch_size << doublings


def _times_batch_fits_gpu(record: Record) -> float:
    """Return how many times the batch fits on the GPU, if all that PyTorch frees between steps grows with it."""
    memory = record.memory
    if ran_out(record):
        return 0.0
    if memory and memory.room_bytes and memory.fixed_bytes is not None and memory.batch_bytes is not None:
        return (USABLE_MEMORY_SHARE * memory.room_bytes - memory.fixed_bytes) / max(1, memory.batch_bytes)
    return _times_by_readings(record)


def _times_by_readings(record: Record) -> float:
    """Return how many times the batch fits, by NVML's readings.

    For a record without memory by owner. NVML's readings count an earlier cell's cache as taken.
    """
    gpu = Context(record).card
    peak_bytes = record.model.gpu_peak_bytes
    if not gpu or not gpu.memory_bytes or not peak_bytes:
        return math.inf
    # What stays between steps is the weights and the optimizer's state.
    between_steps_bytes = [span.gpu_bytes for span in record.spans if span.gpu_bytes]
    fixed_bytes = min(between_steps_bytes, default=0)
    used_bytes = [reading.memory_bytes or 0 for reading in record.readings if reading.card == gpu.index]
    outside_pytorch_bytes = max(0, max(used_bytes, default=0) - peak_bytes)

    available_bytes = USABLE_MEMORY_SHARE * gpu.memory_bytes - outside_pytorch_bytes - fixed_bytes
    batch_bytes = max(1, peak_bytes - fixed_bytes)
    return available_bytes / batch_bytes
