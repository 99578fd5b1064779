"""What a measurement is asked to do, checked before it starts."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nbgpudiag.measure.steps.counter import OnStep


@dataclass(frozen=True)
class RecorderOptions:
    """Raises ValueError for a value that makes no sense."""

    steps: int | None = None  # end the block after this many
    seconds: float | None = None  # or after this long
    sampler: str = "timer"  # or "thread"
    on_step: OnStep | None = None
    # False, as in a rerun, leaves out the checks that slow a step: Python loops, frozen layers, padding, matrix work.
    counts_operations: bool = True

    def __post_init__(self) -> None:
        steps = self.steps
        if steps is not None and not (isinstance(steps, int) and steps >= 1):
            raise ValueError(f"steps must be a whole number of at least 1, not {steps!r}")
        seconds = self.seconds
        if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
            raise ValueError(f"seconds must be a number above 0, not {seconds!r}")
        if self.sampler not in ("timer", "thread"):
            raise ValueError(f'sampler must be "timer" or "thread", not {self.sampler!r}')
