"""Writing to the terminal after the user's script, and showing a rerun's progress there."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from nbgpudiag.record.units import percent
from nbgpudiag.sandbox.deadline import Unwatched

STDOUT = 1
STDERR = 2
_CLEAR_LINE = "\r\x1b[K"


def write(text: str, descriptor: int, end: str = "\n") -> None:
    """Write straight to a descriptor: the script may have replaced or closed `sys.stdout`, or be in a write to it."""
    for stream in (sys.stdout, sys.__stdout__, sys.stderr):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    with suppress(OSError), open(descriptor, "w", errors="replace", closefd=False) as output:
        print(text, file=output, end=end)


class Progress(Unwatched):
    """Shows progress on standard error: one line that is rewritten in a terminal, or a line for each stage in a log."""

    def __init__(self) -> None:
        self._is_terminal = os.isatty(STDERR)
        self._stage: str | None = None

    def progress(self, text: str, share: float) -> None:
        if self._is_terminal:
            write(f"{_CLEAR_LINE}nbgpudiag: {text} ({percent(share)} of the time limit)", STDERR, end="")
        elif text != self._stage:
            write(f"nbgpudiag: {text}", STDERR)
        self._stage = text

    def done(self) -> None:
        if self._is_terminal:
            write(_CLEAR_LINE, STDERR, end="")
