"""The time that the probes take from the user's code."""

from __future__ import annotations

from collections.abc import Callable

CALL_S = 2e-6  # an estimate of what the wrappers around a metered call add
MAX_CALL_S = 0.0005  # a probe that took longer lost its core or the GIL, or did work that is timed by itself


class CostMeter:
    """Adds up calls of probes, by the clock `now`."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.now = now
        self.seconds = 0.0

    def add_call(self, began: float) -> None:
        """Count a call that `began` by `now`, and has just ended."""
        self.seconds += CALL_S + min(self.now() - began, MAX_CALL_S)
