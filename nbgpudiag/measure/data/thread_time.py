"""Computing, queueing for a core, or waiting: how a thread spent a stretch of time."""

from __future__ import annotations

import os
from pathlib import Path
from time import perf_counter, thread_time

from nbgpudiag.record.model import ThreadTime


def scheduled(task: str = "thread-self") -> tuple[float, float] | None:
    """Seconds that a task under /proc has run, and has been ready to run with no core free."""
    try:
        file = os.open(f"/proc/{task}/schedstat", os.O_RDONLY)
        try:
            running, queued = os.read(file, 128).split()[:2]
        finally:
            os.close(file)
    except (OSError, ValueError):
        return None
    return int(running) / 1e9, int(queued) / 1e9


def bytes_read() -> int:
    """What the calling thread has read so far, by system calls or by faults on mapped files; 0 if unknown."""
    try:
        faults = int(Path("/proc/thread-self/stat").read_bytes().rpartition(b")")[2].split()[9])
        return int(Path("/proc/thread-self/io").read_bytes().split()[1]) + 4096 * faults
    except (OSError, ValueError, IndexError):
        return 0


def add_efforts(first: ThreadTime | None, second: ThreadTime) -> ThreadTime:
    if first is None:
        return second
    queued_s = None if first.queued_s is None or second.queued_s is None else first.queued_s + second.queued_s
    return ThreadTime(
        first.seconds + second.seconds, first.cpu_s + second.cpu_s, queued_s, first.batches + second.batches
    )


class Stopwatch:
    """Times the making of one batch on the calling thread."""

    def __init__(self) -> None:
        self._scheduled, self._cpu, self._start = scheduled(), thread_time(), perf_counter()

    def read(self) -> ThreadTime:
        seconds, cpu_s, now = perf_counter() - self._start, thread_time() - self._cpu, scheduled()
        return ThreadTime(seconds, cpu_s, now[1] - self._scheduled[1] if now and self._scheduled else None, 1)
