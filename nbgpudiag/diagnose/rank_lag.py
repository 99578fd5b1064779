"""Whether the slowest rank of a distributed job holds the others up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nbgpudiag.record.model import Rank
from nbgpudiag.record.ranks import own_s, slowest, typical

MIN_WAITING_SHARE = 0.15  # of a step; GPUs of one model differ by up to a tenth, from their power limits and cooling
MIN_WORK_RATIO = 1.25  # to the typical rank's own work; a smaller difference between short steps is noise
# With fewer steps, or less time lost in all, one turn of a busy machine's scheduler could explain the lag.
MIN_STEPS = 5
MIN_LOST_S = 0.1
MIN_STANDARD_ERRORS = 3.0  # a rank lags by this much by chance about once in 700
# A rank that pauses once or twice may have been unlucky. One that pauses more often has a regular cause, such as
# saving checkpoints. The pauses cannot be counted, but n pauses of equal length raise a rank's mean step time by about
# √n of its own standard errors. So the lag must exceed √2 of them.
MAX_CHANCE_PAUSES = 2


@dataclass(frozen=True)
class RankLag:
    """A slow rank for which the others wait."""

    slow: Rank
    typical: Rank
    share: float  # of the typical rank's time, in which it waits for the slow one


def find_lag(ranks: Sequence[Rank]) -> RankLag | None:
    """Return the slowest rank's lag if it is large, is not chance, and makes the other ranks wait."""
    slow = slowest(ranks)
    usual = typical(ranks)
    if slow is None or usual is None or not usual.step_s:
        return None
    lag_s = own_s(slow) - own_s(usual)
    extra_wait_s = communication_s(usual) - communication_s(slow)
    share = min(lag_s, extra_wait_s) / (usual.step_s + usual.evaluation_s)
    is_large = share >= MIN_WAITING_SHARE and own_s(slow) >= MIN_WORK_RATIO * own_s(usual)
    if is_large and _is_beyond_chance(lag_s, slow, usual):
        return RankLag(slow, usual, share)
    return None


def communication_s(rank: Rank) -> float:
    """Return the seconds a step that a rank spends in collectives, waiting included."""
    return rank.phases.get("communication", 0.0)


def _is_beyond_chance(lag_s: float, slow: Rank, usual: Rank) -> bool:
    slow_steps = slow.steps or 0
    usual_steps = usual.steps or 0
    if min(slow_steps, usual_steps) < MIN_STEPS or lag_s * slow_steps < MIN_LOST_S:
        return False
    # The difference between two ranks has √2 times the standard error of one.
    by_noise_s = MIN_STANDARD_ERRORS * math.sqrt(2) * (usual.noise_s or 0.0)
    by_pauses_s = math.sqrt(MAX_CHANCE_PAUSES) * (slow.noise_s or 0.0)
    return lag_s > max(by_noise_s, by_pauses_s)
