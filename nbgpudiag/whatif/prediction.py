"""A change's gain, predicted from the record alone: the model of a step with the change, against that without."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from nbgpudiag.record.model import Record
from nbgpudiag.record.totals import steady
from nbgpudiag.whatif.step_fit import fit
from nbgpudiag.whatif.step_model import StepModel

ACCURACY = 1.15  # predictions aim to be within this factor, so a smaller gain may be none
WIDEST_RATIO = ACCURACY**2  # of the best case to the worst: then their middle is that near to both


@dataclass(frozen=True)
class Prediction:
    """The speed-up in samples per second, in the worst and the best case that the record allows."""

    worst: float
    best: float

    @property
    def gain(self) -> float | None:
        """The speed-up to expect, or None if the two cases are too far apart to name one."""
        if self.best > WIDEST_RATIO * self.worst:
            return None
        return math.sqrt(self.worst * self.best)


def is_worthwhile(expected: Prediction | None) -> bool:
    """Whether a gain is expected, or where no figure can be named, at least possible."""
    return expected is not None and (expected.gain or expected.best) >= ACCURACY


def predict_step(record: Record, change: Callable[[StepModel], StepModel | None]) -> Prediction | None:
    """Return the prediction for `change`. None if the run had no steady loop, or `change` returns None."""
    before = fit(record)
    if before is None:
        return None
    worst, best = (_speed_up(record, before, change(replace(before, best_case=case))) for case in (False, True))
    if worst is None or best is None:
        return None
    return Prediction(min(worst, best), max(worst, best))


def _speed_up(record: Record, before: StepModel, after: StepModel | None) -> float | None:
    if after is None:
        return None
    # Time that the model does not explain stays. With workers it is mostly their queueing for cores, which scales
    # both sides alike. So does time that the model explains twice.
    unexplained_s = 0.0
    if not before.workers:
        unexplained_s = max(0.0, (steady(record).step_s or 0.0) - before.seconds())
    before_s = before.seconds() + unexplained_s
    after_s = after.seconds() + unexplained_s
    if not before_s or not after_s:
        return None
    return after.samples / before.samples * before_s / after_s
