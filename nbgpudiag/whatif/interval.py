"""From reruns made in turn to a speed-up, its interval and a verdict."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from nbgpudiag.record.results import Verdict

NOTICEABLE = 0.03
WORTH_KNOWING = 1.15  # an interval that holds both 1 and a gain or loss this large decides nothing
# Student's t for 98 %, by degrees of freedom. Wider than 95 %, because the result is looked at after every round.
_T = (31.82, 6.96, 4.54, 3.75, 3.36, 3.14, 3.00, 2.90, 2.82, 2.76, 2.72, 2.68, 2.65)


@dataclass(frozen=True)
class Estimate:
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
        """More rounds would neither change the verdict nor much the figure."""
        margin = self.high / self.speedup - 1
        if self.rounds < 3 or self.verdict == "undecided":
            return False
        if self.verdict == "no-difference":
            return margin < NOTICEABLE + 0.01
        return margin < min(0.12, abs(math.log(self.speedup)) / 2)


def estimate(ratios: Sequence[float], errors: Sequence[float]) -> Estimate:
    """`ratios` has each round's speed-up, and `errors` its relative standard error from within its two reruns.

    From five rounds on, the outer fifths count only as their neighbours (Yuen), since a shared machine has bad moments.
    """
    logs, count = sorted(map(math.log, ratios)), len(ratios)
    cut = count // 5
    middle = logs[cut : count - cut]
    if count >= 3:
        error = stdev(middle[:1] * cut + middle + middle[-1:] * cut) * math.sqrt(count) / len(middle)
        margin = error * _T[min(len(middle) - 2, len(_T) - 1)]
    else:  # too few to tell their spread, so the steps' own spread stands in, and drift is allowed for
        between = stdev(logs) / math.sqrt(count) if count > 1 else 0.0
        margin = max(_T[2] * max(between, fmean(errors) / math.sqrt(count)), 0.1 / count)
    mean, margin = fmean(middle), min(margin, 5.0)
    return Estimate(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin), count)
