"""How fast memory rose in the profiled run, and following it from step to step in a rerun."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.memory_cause import MemoryCause, find_cause, ran_out
from nbgpudiag.diagnose.memory_forecast import Holder, soonest_forecast
from nbgpudiag.measure.memory.host_monitor import HostMemoryMonitor
from nbgpudiag.record.model import Record
from nbgpudiag.record.totals import steady, whole
from nbgpudiag.runtime import allocator
from nbgpudiag.runtime.halt import Halt

# `what_if(measure="memory")` compares growth in the place of speed.
MEASURE = "measure"
MEMORY = "memory"
FEWEST_LEVELS = 8  # readings of the memory in use: two for each quarter of a rerun
GPU_STEPS = 24  # the allocator's figures are exact, but in the first quarter the rerun itself keeps the losses
HOST_STEPS = 96  # twice the steps that the host's allocator may take to settle
HOST_RISE_BYTES = 96 * 2**20  # well above the few MB by which host memory varies
LONGEST_S = 8.0  # of steps in a rerun, unless that is fewer than `FEWEST_LEVELS`
HOST_READINGS = 48  # in a rerun; each walks the workers' page tables
SAFE_SHARE = 0.5  # of the free memory, which a rerun may fill


class Leak(NamedTuple):
    """The profiled run's growth."""

    holder: Holder
    step_bytes: float

    @property
    def on_gpu(self) -> bool:
        return self.holder is Holder.GPU


def find_leak(record: Record) -> Leak | None:
    """Return the growth behind `memory-growth`, or the one that made the GPU run out."""
    if not ran_out(record):
        forecast = soonest_forecast(Context(record))
        return Leak(forecast.holder, forecast.rise.step_bytes) if forecast else None
    if record.memory is None or find_cause(record) != MemoryCause.GROWTH:
        return None
    return Leak(Holder.GPU, record.memory.grown_bytes / max(1, whole(record).steps))


def steps_to_show(leak: Leak, record: Record) -> int:
    """Return how many steps of a rerun should show the growth."""
    steps = GPU_STEPS if leak.on_gpu else max(HOST_STEPS, HOST_RISE_BYTES / leak.step_bytes)
    step_s = steady(record).step_s
    affordable = LONGEST_S / step_s if step_s else math.inf
    return round(max(FEWEST_LEVELS, min(steps, affordable)))


def rise_a_step(levels: Sequence[int], steps_apart: int = 1) -> float | None:
    """Return the bytes that a step adds, or None for too few levels.

    The first quarter is warm-up. The lowest levels of the second and the last leave out memory that is freed again.
    """
    if len(levels) < FEWEST_LEVELS:
        return None
    quarter = len(levels) // 4
    risen_bytes = min(levels[-quarter:]) - min(levels[quarter : 2 * quarter])
    return max(0, risen_bytes) / ((len(levels) - 2 * quarter) * steps_apart)


class Rises(NamedTuple):
    """The bytes that a step of a rerun added. Each is None if it is unknown."""

    steps: int
    gpu_bytes: float | None
    host_bytes: float | None


@dataclass(frozen=True)
class GrowthCourse:
    """A rerun ends after `steps`, or before its growth can fill either memory."""

    steps: int
    gpu: int | None
    gpu_free_bytes: float
    host_free_bytes: float


class GrowthMeter(HostMemoryMonitor):
    """Reads both memories between a rerun's steps, and raises `Halt` at the course's end. It starts no thread."""

    def __init__(self, course: GrowthCourse) -> None:
        super().__init__(age_s=lambda: 0.0, attempt=lambda work: None)
        self._course = course
        self._steps = 0
        self._steps_apart = max(1, course.steps // HOST_READINGS)
        self._gpu_levels: list[int] = []
        self._host_levels: list[int] = []

    def on_step(self) -> None:
        course = self._course
        self._steps += 1
        if course.gpu is not None and (stats := allocator.read_stats(course.gpu)):
            self._gpu_levels.append(stats.allocated_bytes)
        if self._steps % self._steps_apart == 0 and (reading := self._read_processes(0.0)):
            self._host_levels.append(reading.job_bytes)
        fills_gpu = _fills(self._gpu_levels, course.gpu_free_bytes)
        fills_host = _fills(self._host_levels, course.host_free_bytes)
        if self._steps >= course.steps or fills_gpu or fills_host:
            raise Halt

    @property
    def rises(self) -> Rises:
        return Rises(self._steps, rise_a_step(self._gpu_levels), rise_a_step(self._host_levels, self._steps_apart))


def _fills(levels: Sequence[int], free_bytes: float) -> bool:
    return bool(levels) and levels[-1] - levels[0] > SAFE_SHARE * free_bytes
