"""How forked ranks agree on their last step, through memory that they share with their parent.

All ranks must stop after the same step. Otherwise some would wait for ever in a collective that the others never join.
"""

from __future__ import annotations

import mmap
import sys

STEPS_AHEAD = 2  # a rank may already be inside the step after the furthest one that has ended

# The slots of the shared memory. Each holds a whole number, and starts at 0.
_SLOTS = 5
_REQUESTED, _FURTHEST_STEP, _LAST_STEP, _STOPPED, _CLOSED = range(_SLOTS)


class StopAgreement:
    """Made in the parent before any fork. Every process then sees the same values."""

    def __init__(self, max_steps: int | None) -> None:
        self._shared = memoryview(mmap.mmap(-1, 8 * _SLOTS)).cast("q")
        self._shared[_LAST_STEP] = min(max_steps or 0, sys.maxsize)

    @property
    def last_step(self) -> int:
        """The step after which the ranks stop, or 0 while there is none."""
        return self._shared[_LAST_STEP]

    @property
    def ranks_stopped(self) -> bool:
        """Whether a rank has reached the last step."""
        return bool(self._shared[_STOPPED])

    @property
    def closed(self) -> bool:
        """Whether the parent's measurement has ended."""
        return bool(self._shared[_CLOSED])

    def request_stop(self) -> None:
        """In the parent: have the ranks stop as soon as they all can."""
        self._shared[_REQUESTED] = 1

    def close(self) -> None:
        """In the parent: from here on, ranks that have not begun to stop run to their own end."""
        self._shared[_CLOSED] = 1

    def must_stop_after(self, step: int, out_of_time: bool) -> bool:
        """In a rank: report that step number `step` has ended, and learn whether it was the last."""
        shared = self._shared
        furthest = max(step, shared[_FURTHEST_STEP])
        shared[_FURTHEST_STEP] = furthest
        if self.closed and not self.ranks_stopped:
            return False

        # A last step that is about as near is left alone, since another rank may have stopped there already.
        last_step_is_near = 0 < self.last_step <= furthest + STEPS_AHEAD + 1
        if (shared[_REQUESTED] or out_of_time) and not last_step_is_near:
            shared[_LAST_STEP] = furthest + STEPS_AHEAD
        if not 0 < self.last_step <= step:
            return False
        shared[_STOPPED] = 1
        return True
