"""The result of comparing two runs, and a cell's earlier runs, as plain data that is saved with a report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

ComparisonVerdict = Literal["faster", "slower", "no-difference", "undecided", "refused"]
Unit = Literal["sample", "step"]

# The time that a comparison counts beside the phases of the main steps.
EVALUATION = "evaluation"
ONCE = "one-off"  # after the last step, and in compiling again
# The differences that a report refers to.
BATCH_SIZE = "Batch size"
SET_UP = "Set-up and warm-up, not counted"


@dataclass(frozen=True)
class Side:
    """One of two compared runs."""

    phases: dict[str, float] = field(default_factory=dict)  # seconds for each unit, with `EVALUATION` and `ONCE`
    batch_size: int | None = None

    @property
    def unit_s(self) -> float:
        return sum(self.phases.values())


@dataclass(frozen=True)
class Difference:
    """Something besides speed in which two runs differ, in words."""

    what: str
    before: str
    after: str


@dataclass(frozen=True)
class RunChange:
    """How the speed changed from one run to another. If `verdict` is `refused`, there are no figures."""

    verdict: ComparisonVerdict
    speedup: float | None = None
    low: float | None = None
    high: float | None = None
    unit: Unit = "sample"
    before: Side | None = None
    after: Side | None = None
    differences: tuple[Difference, ...] = ()
    remarks: tuple[str, ...] = ()  # why it was refused, or what to know about the result
    doubt: str | None = None  # for `undecided`: what may explain the change, such as "a warm file cache"
    baseline: str = "before"  # names the earlier run, in a way that can follow "faster than"


@dataclass(frozen=True)
class PastRun:
    """One row of a cell's history."""

    number: int  # 1 for the cell's first run in this kernel
    outcome: str
    wall_s: float
    finding: str  # the title of its verdict
    throughput: float | None = None
    edited: bool = False  # the cell's text is not that of the run before
    verdict: ComparisonVerdict | None = None  # against the last run that had steps to compare
    speedup: float | None = None
