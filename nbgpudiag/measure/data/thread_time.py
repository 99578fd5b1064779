"""How a thread spends its time: on a core, queued for a core, or waiting. Read from Linux's /proc where it exists."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from time import perf_counter, thread_time
from typing import NamedTuple

from nbgpudiag.record.model import ThreadTime

SLOW_FETCH_S = 0.002  # a slower fetch is always worth the 30 µs of asking the scheduler about it

_SCHEDSTAT_BYTES = 128  # room for the file's three 64-bit numbers


class SchedulerTime(NamedTuple):
    """The scheduler's totals for one task since it started."""

    running_s: float
    queued_s: float  # ready to run, with no core free


def scheduled(task: str = "thread-self") -> SchedulerTime | None:
    """Read the totals of the task whose folder under /proc is `task`, or None if the system does not give them."""
    try:
        file = os.open(f"/proc/{task}/schedstat", os.O_RDONLY)
        try:
            running_ns, queued_ns, *_ = os.read(file, _SCHEDSTAT_BYTES).split()
        finally:
            os.close(file)
    except (OSError, ValueError):
        return None
    return SchedulerTime(int(running_ns) / 1e9, int(queued_ns) / 1e9)


def other_threads_queued_s(own_task: str) -> dict[str, float]:
    """Read how long each thread of this process but `own_task` has queued for a core, by its folder under /proc."""
    try:
        tasks = [f"self/task/{path.name}" for path in Path("/proc/self/task").iterdir()]
    except OSError:
        return {}
    totals = {task: scheduled(task) for task in tasks if task != own_task}
    return {task: total.queued_s for task, total in totals.items() if total}


def add_thread_times(total: ThreadTime | None, more: ThreadTime) -> ThreadTime:
    """Add `more` to `total`, which is None at first. The time queued is unknown if it is unknown in either."""
    if total is None:
        return more
    queued_s = None
    if total.queued_s is not None and more.queued_s is not None:
        queued_s = total.queued_s + more.queued_s
    return ThreadTime(
        seconds=total.seconds + more.seconds,
        cpu_s=total.cpu_s + more.cpu_s,
        queued_s=queued_s,
        batches=total.batches + more.batches,
    )


class ThreadStopwatch:
    """Measures how the thread that makes it spends its time from then on. `cpu_clock` is that thread's."""

    def __init__(self, clock: Callable[[], float] = perf_counter, cpu_clock: Callable[[], float] = thread_time) -> None:
        self._clock = clock
        self._cpu_clock = cpu_clock
        # A thread often loses its core as it reads its CPU clock. That comes first, here and in `read`, so that the
        # scheduler and the wall clock agree on whether the wait for the core belongs to the interval.
        self._cpu_s = cpu_clock()
        self._scheduled = scheduled()
        self._started_at = clock()

    def read(self) -> ThreadTime:
        """Return the time so far, counted as one batch. Call it on the thread that made the stopwatch."""
        cpu_s = self._cpu_clock() - self._cpu_s
        seconds = self._clock() - self._started_at
        now = scheduled()
        queued_s = None
        if now and self._scheduled:
            queued_s = now.queued_s - self._scheduled.queued_s
        return ThreadTime(seconds, cpu_s, queued_s, batches=1)
