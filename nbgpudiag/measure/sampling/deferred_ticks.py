"""Giving a line that calls nothing the time that the timer blames on a later line.

Python handles a signal only at a call, a loop's turn or a return. So a tick during `batch = table[rows]` is handled
on the line after it. A second thread can run during such an operation, and sees the true line. It glances at the
stack now and then, and the later line's time is split in proportion to those glances.
"""

from __future__ import annotations

import dis
from collections import Counter
from functools import lru_cache
from types import CodeType, FrameType

from nbgpudiag.runtime.user_code import Line, user_frame, user_line

# How the names begin of the instructions at which Python may handle a signal.
_SIGNAL_CHECKS = ("CALL", "FOR_ITER", "JUMP_BACKWARD", "RETURN", "YIELD")


class DeferredTicks:
    """Where a second thread found the training thread, and on which line the ticks of each line are handled."""

    def __init__(self) -> None:
        self._glances: Counter[Line | None] = Counter()
        self._handled_at: dict[Line, Line] = {}  # only for lines that call nothing

    def observe(self, frame: FrameType | None) -> None:
        """Count one glance at the training thread, whose innermost frame is `frame`."""
        line = user_line(frame)
        self._glances[line] += 1
        if frame is None or line is None or user_frame(frame) is not frame:
            return
        filename, number = line
        later_number = _line_of_next_signal_check(frame.f_code, number)
        if later_number is not None:
            self._handled_at[line] = (filename, later_number)

    def true_lines(self, blamed: Line | None) -> dict[Line | None, float]:
        """The lines on which the ticks handled at `blamed` fell, and the share of each."""
        handled_at = self._handled_at.copy()  # the second thread may add to it meanwhile
        earlier = [line for line, later in handled_at.items() if later == blamed]
        if not earlier:
            return {blamed: 1.0}
        glances = {line: self._glances[line] for line in (blamed, *earlier)}
        total = sum(glances.values())
        return {line: count / total for line, count in glances.items() if count}


@lru_cache(maxsize=256)
def _line_of_next_signal_check(code: CodeType, line: int) -> int | None:
    """The line at which Python next checks for signals once `line` has begun, or None if `line` itself does."""
    line_starting_at = dict(dis.findlinestarts(code))
    current_line = None
    has_begun = False
    for instruction in dis.get_instructions(code):
        current_line = line_starting_at.get(instruction.offset, current_line)
        if current_line == line:
            has_begun = True
        if has_begun and instruction.opname.startswith(_SIGNAL_CHECKS):
            return None if current_line == line else current_line
    return None
