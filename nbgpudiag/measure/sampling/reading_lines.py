"""Recognising the lines with which a loop that has no DataLoader reads its data.

Such a line keeps waiting while bytes come in. Nothing on its stack need show that, as in `batch = memmap[rows]`.
"""

from __future__ import annotations

import linecache
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from nbgpudiag.runtime.user_code import Line

MIN_READ_BYTES = 4000  # between two waits; more than our own reads of /proc
MIN_READING_WAITS = 3  # more than a library has while it is first loaded from disk

_PAGE_BYTES = 4096
_MAJOR_FAULTS_FIELD = 9  # of /proc/PID/stat, counted from the end of the command's name
_READ_CHARS_FIELD = 1  # of /proc/PID/io: the number after "rchar:"

# Only what a line calls is judged, so a variable named `catalog` or `log_mel` does not make it a write.
_CALLEE = re.compile(r"([\w.]+)\s*\(")
# A word of the function's name, as in `save_pretrained`, `np.savez`, `cv2.imwrite` and `pprint`.
_WRITING_FUNCTION = re.compile(r"(^|_)(im|p)?(save(?!d)|write|dump|print|sleep)", re.IGNORECASE)
# `wandb.log` and `log_metrics`, unless one of these modules makes it a logarithm.
_LOGGING_FUNCTION = re.compile(r"_*log(_|$)")
_MATH_MODULES = ("math", "np", "numpy", "torch", "F")
# Any method of `logger`, `logging` or `tb_writer`.
_WRITING_OBJECT = re.compile(r"(^|_)(log|logger|logging|writer)$", re.IGNORECASE)


def bytes_read() -> int:
    """What the calling thread has read so far, by system calls or by faults on mapped files; 0 if unknown."""
    try:
        stat = Path("/proc/thread-self/stat").read_bytes()
        _, _, after_name = stat.rpartition(b")")  # the command's name may hold spaces
        major_faults = int(after_name.split()[_MAJOR_FAULTS_FIELD])
        io_counters = Path("/proc/thread-self/io").read_bytes()
        read_by_calls = int(io_counters.split()[_READ_CHARS_FIELD])
    except (OSError, ValueError, IndexError):
        return 0
    return read_by_calls + _PAGE_BYTES * major_faults


def writes_or_sleeps(source: str) -> bool:
    """Whether a line of source calls something that saves, logs, prints or sleeps, and so waits for no data."""
    for callee in _CALLEE.findall(source):
        *owners, function = callee.split(".")
        if _WRITING_FUNCTION.search(function):
            return True
        if _LOGGING_FUNCTION.match(function) and not any(owner in _MATH_MODULES for owner in owners):
            return True
        if any(_WRITING_OBJECT.search(owner) for owner in owners):
            return True
    return False


class ReadingLines:
    """Counts how often each line was found waiting while its thread's count of bytes read rose."""

    def __init__(self, read_counter: Callable[[], int] = bytes_read) -> None:
        self._read_counter = read_counter
        self._previous_bytes = 0  # at the previous wait; 0 if there was none, or if unknown
        self._reading_waits: Counter[Line | None] = Counter()

    def observe(self, line: Line | None, waited: bool) -> bool:
        """Take a stack sample at `line` into account, on the sampled thread. Returns whether the line reads data."""
        if waited and self._reading_waits[line] < MIN_READING_WAITS:
            before = self._previous_bytes
            self._previous_bytes = self._read_counter()
            has_read = before != 0 and self._previous_bytes - before > MIN_READ_BYTES
            # Another line may have read those bytes, so a line that waits for a reason of its own is left out.
            if has_read and not (line and writes_or_sleeps(linecache.getline(*line))):
                self._reading_waits[line] += 1
        return self._reading_waits[line] >= MIN_READING_WAITS
