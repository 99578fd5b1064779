"""Recognising the lines with which a loop that has no DataLoader reads its data.

Such a line keeps waiting while bytes come in. Nothing on its stack need show that, as in `batch = memmap[rows]`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nbgpudiag.runtime.user_code import Line

MIN_READ_BYTES = 4000  # between two waits; more than our own reads of /proc
MIN_READING_WAITS = 3  # more than a library has while it is first loaded from disk

_PAGE_BYTES = 4096
_MAJOR_FAULTS_FIELD = 9  # of /proc/PID/stat, counted from the end of the command's name
_READ_CHARS_FIELD = 1  # of /proc/PID/io: the number after "rchar:"
_WRITTEN_CHARS_FIELD = 3  # and after "wchar:"


class BytesMoved(NamedTuple):
    """What one thread has read and written since it started."""

    read: int  # by system calls, or by faults on mapped files
    written: int


def bytes_moved() -> BytesMoved | None:
    """The calling thread's totals, or None if the system does not give them."""
    try:
        stat = Path("/proc/thread-self/stat").read_bytes()
        _, _, after_name = stat.rpartition(b")")  # the command's name may hold spaces
        major_faults = int(after_name.split()[_MAJOR_FAULTS_FIELD])
        io_counters = Path("/proc/thread-self/io").read_bytes().split()
        read_by_calls = int(io_counters[_READ_CHARS_FIELD])
        written = int(io_counters[_WRITTEN_CHARS_FIELD])
    except (OSError, ValueError, IndexError):
        return None
    return BytesMoved(read_by_calls + _PAGE_BYTES * major_faults, written)


class ReadingLines:
    """Counts how often each line was found waiting while its thread read, and read more than it wrote."""

    def __init__(self, counter: Callable[[], BytesMoved | None] = bytes_moved) -> None:
        self._counter = counter
        self._previous: BytesMoved | None = None  # at the previous wait
        self._reading_waits: Counter[Line | None] = Counter()

    def observe(self, line: Line | None, waited: bool) -> bool:
        """Take a stack sample at `line` into account, on the sampled thread. Returns whether the line reads data.

        Another line may have read the bytes. So `waited` must be false where the stack shows a reason of its own for
        the wait: see `activity.may_wait_for_data`.
        """
        if waited and self._reading_waits[line] < MIN_READING_WAITS:
            before = self._previous
            now = self._counter()
            self._previous = now
            if before and now and now.read - before.read > max(MIN_READ_BYTES, now.written - before.written):
                self._reading_waits[line] += 1
        return self._reading_waits[line] >= MIN_READING_WAITS
