"""From reruns made in turn to a speed-up, its interval and a verdict."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from nbgpudiag.record.results import Verdict

NOTICEABLE = 0.03  # a smaller gain or loss is not worth an edit, even where it is certain
WORTH_KNOWING = 1.15  # an interval that holds both 1 and a gain or loss this large decides nothing
# Student's t for 98 %, by degrees of freedom. Wider than 95 %, because the result is looked at after every round.
_T = (31.82, 6.96, 4.54, 3.75, 3.36, 3.14, 3.00, 2.90, 2.82, 2.76, 2.72, 2.68, 2.65)

LEAST_ROUNDS_FOR_SPREAD = 3  # with two, t is 31.82, and no interval would decide anything
TRIMMED_ONE_IN = 5  # of the rounds, at each end: Yuen's usual 20 %
# With fewer rounds, the spread within each rerun stands in. Each has four parts, so three degrees of freedom.
WITHIN_RERUN_DEGREES = 3
DRIFT = 0.1  # the least margin of one round: the machine may have changed between its two reruns
WIDEST_MARGIN = 5.0  # in logarithms, about 150 times; it keeps the bounds finite

# Relative margins below which more rounds are not worth the wait.
CLEAR_MARGIN = 0.12  # of a gain or loss
CLEAR_MARGIN_OF_NO_DIFFERENCE = NOTICEABLE + 0.01  # so that little that is noticeable fits inside it


@dataclass(frozen=True)
class Estimate:
    """A speed-up and its interval."""

    speedup: float
    low: float
    high: float
    rounds: int

    @property
    def verdict(self) -> Verdict:
        if self.low <= 1 <= self.high or abs(self.speedup - 1) < NOTICEABLE:
            is_wide = self.high > WORTH_KNOWING or self.low < 1 / WORTH_KNOWING
            return "undecided" if is_wide else "no-difference"
        return "faster" if self.speedup > 1 else "slower"

    @property
    def clear(self) -> bool:
        """Whether more rounds would neither change the verdict nor much the figure."""
        if self.rounds < LEAST_ROUNDS_FOR_SPREAD or self.verdict == "undecided":
            return False
        margin = self.high / self.speedup - 1
        if self.verdict == "no-difference":
            return margin < CLEAR_MARGIN_OF_NO_DIFFERENCE
        half_of_effect = abs(math.log(self.speedup)) / 2
        return margin < min(CLEAR_MARGIN, half_of_effect)


def estimate(ratios: Sequence[float], errors: Sequence[float]) -> Estimate:
    """Combine the rounds' speed-ups. `errors` has each one's relative standard error from within its two reruns.

    From five rounds on, the outer fifths count only as their neighbours (Yuen), since a shared machine has bad moments.
    """
    logs = [math.log(ratio) for ratio in ratios]
    rounds = len(logs)
    middle = [logs[index] for index in middle_rounds(ratios)]
    trimmed = (rounds - len(middle)) // 2
    mean = fmean(middle)

    has_spread = rounds >= LEAST_ROUNDS_FOR_SPREAD
    margin = _trimmed_margin(middle, trimmed) if has_spread else _margin_of_few_rounds(logs, errors)
    margin = min(margin, WIDEST_MARGIN)
    return Estimate(speedup=math.exp(mean), low=math.exp(mean - margin), high=math.exp(mean + margin), rounds=rounds)


def middle_rounds(ratios: Sequence[float]) -> list[int]:
    """Return the indices of the rounds whose mean is the speed-up, from the lowest ratio to the highest."""
    ordered = sorted(range(len(ratios)), key=lambda index: ratios[index])
    trimmed = len(ordered) // TRIMMED_ONE_IN
    return ordered[trimmed : len(ordered) - trimmed]


def _trimmed_margin(middle: list[float], trimmed: int) -> float:
    """Return the margin of the mean of `middle`, which has lost `trimmed` values at each end."""
    winsorized = [middle[0]] * trimmed + middle + [middle[-1]] * trimmed
    standard_error = stdev(winsorized) * math.sqrt(len(winsorized)) / len(middle)
    return standard_error * _student_t(degrees=len(middle) - 1)


def _margin_of_few_rounds(logs: list[float], errors: Sequence[float]) -> float:
    rounds = len(logs)
    between_rounds = stdev(logs) if rounds > 1 else 0.0
    standard_error = max(between_rounds, fmean(errors)) / math.sqrt(rounds)
    return max(standard_error * _student_t(WITHIN_RERUN_DEGREES), DRIFT / rounds)


def _student_t(degrees: int) -> float:
    """Beyond the table, its last value is used, which errs on the wide side."""
    return _T[min(degrees, len(_T)) - 1]
