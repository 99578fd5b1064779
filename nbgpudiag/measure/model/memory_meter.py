"""Readings of the memory in use on the GPU and on the host, taken between steps."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import psutil

from nbgpudiag.runtime import allocator

# The time between readings is a share of the run so far, up to a limit. That gives a short run enough readings to show
# a trend, and keeps their cost low in a long one.
INTERVAL_SHARE = 0.05
MAX_INTERVAL_S = 2.0
# The first rise in memory that counts as growth. The threshold doubles each time, so that a small leak is noticed
# early and a large one causes few searches of the loop's variables.
FIRST_GROWTH_BYTES = 1 << 20


class MemoryInUse(NamedTuple):
    """Bytes in use, each None if unknown."""

    gpu_bytes: int | None = None  # held by tensors
    host_bytes: int | None = None  # resident, and private to this process


class MemoryMeter:
    """Reads the memory in use at a limited rate, and tells when it has grown."""

    def __init__(self, clock: Callable[[], float] = perf_counter) -> None:
        self._clock = clock
        self._process: psutil.Process | None = None
        self._due_at = 0.0
        self._baseline = MemoryInUse()
        self._growth_bytes = FIRST_GROWTH_BYTES

    def read_if_due(self, gpu_index: int | None, age_s: float) -> MemoryInUse | None:
        """Take a reading `age_s` into the run, or return None if the last one is too recent."""
        now = self._clock()
        if now < self._due_at:
            return None
        self._due_at = now + min(MAX_INTERVAL_S, INTERVAL_SHARE * age_s)
        stats = None if gpu_index is None else allocator.read_stats(gpu_index)
        return MemoryInUse(stats.allocated_bytes if stats else None, self._read_host_bytes())

    def check_growth(self, reading: MemoryInUse) -> bool:
        """Return whether either kind of memory has risen past the threshold. If so, `reading` is the new baseline."""
        gpu_rise = _rise_bytes(self._baseline.gpu_bytes, reading.gpu_bytes)
        host_rise = _rise_bytes(self._baseline.host_bytes, reading.host_bytes)
        if max(gpu_rise, host_rise) <= self._growth_bytes:
            return False
        self._baseline = reading
        self._growth_bytes *= 2
        return True

    def _read_host_bytes(self) -> int | None:
        try:
            self._process = self._process or psutil.Process()
            usage = self._process.memory_info()
        except (OSError, psutil.Error):
            return None
        shared_bytes: int = getattr(usage, "shared", 0)  # mapped files and the workers' batches are not a leak
        return usage.rss - shared_bytes


def _rise_bytes(before: int | None, after: int | None) -> int:
    return (after or 0) - (before or 0)
