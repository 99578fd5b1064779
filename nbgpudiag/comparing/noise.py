"""How exactly one run's steps tell its pace.

Neighbouring steps are alike, so the error comes from the means of a few long blocks of steps (batch means). Pauses that
come on a schedule, such as checkpoints, would make the blocks differ although they repeat from run to run. They are
therefore taken out, and are a series of their own.
"""

from __future__ import annotations

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbgpudiag.record.model import Record, Stage

Column = NDArray[np.float64]

BLOCKS = 10  # more would be too short to be independent in a run of a few seconds; fewer would make Student's t large
FIRST_WARM_UP_STEPS = 2  # of training, which always count as warm-up
PAUSE_FACTOR = 2.0  # a step that takes this many times the median holds a pause
LEAST_PAUSE_SHARE = 0.005  # of the steps' time; smaller pauses are many to a block, or else do not matter
PAUSES_TRIED = 8  # the longest ones, of which each pair proposes a schedule
KEPT_SCHEDULE_SHARE = 0.8  # of a schedule's places must hold a pause
LEAST_SCHEDULED = 3  # any two pauses fit a schedule, so two count only if it began with the loop


class Spread(NamedTuple):
    """The standard error of a sum of seconds."""

    seconds: float
    degrees: int  # of freedom


class Noise(NamedTuple):
    """The independent errors in the seconds of some steps, and those steps' scheduled pauses."""

    spreads: tuple[Spread, ...] = ()
    pauses: int = 0
    pause_s: float = 0.0  # of all those pauses


class _Rows(NamedTuple):
    number: NDArray[np.intp]  # among the steps of their kind, with the warm-up
    seconds: Column
    work: Column  # samples, or steps if those were not counted


def measure_noise(record: Record, stage: Stage) -> Noise:
    """Return the noise of a stage's steady steps. It has no spreads with under two steps."""
    rows = _steady_rows(record, stage)
    if len(rows.seconds) < 2:
        return Noise()
    excess_s = rows.seconds - np.median(rows.seconds)
    scheduled = _find_scheduled_pauses(rows, excess_s)
    regular = _batch_means(rows.seconds - np.where(scheduled, excess_s, 0.0), rows.work)
    pauses_s = excess_s[scheduled]
    count = len(pauses_s)
    if not count:
        return Noise((regular,))
    return Noise((regular, _batch_means(pauses_s, np.ones(count))), count, float(pauses_s.sum()))


def _steady_rows(record: Record, stage: Stage) -> _Rows:
    """Return a row for each steady step, or for each span in a record that has no table of steps."""
    spans = [span for span in record.spans if span.stage == stage and span.steps]
    of_kind = np.asarray(record.steps.training, bool) == (stage == "training")
    seconds = np.nan_to_num(np.asarray(record.steps.seconds, float)[of_kind], posinf=0.0, neginf=0.0)
    warm_up_steps = len(seconds) - sum(span.steps for span in spans)
    if warm_up_steps < 0:
        steps = np.array([span.steps for span in spans], float)
        return _Rows(np.arange(len(spans)), np.array([span.seconds for span in spans]), steps)

    # The table does not say which steps warmed up. They are the first, and those that compiled or began a new model.
    # The latter are taken to be the longest.
    ranking_s = seconds.copy()
    ranking_s[: min(warm_up_steps, FIRST_WARM_UP_STEPS)] = math.inf
    steady = np.sort(np.argsort(-ranking_s)[warm_up_steps:])
    samples = np.asarray(record.steps.samples, float)[of_kind][steady]
    work = samples if (samples > 0).all() else np.ones(len(steady))
    return _Rows(steady, seconds[steady], work)


def _batch_means(seconds: Column, work: Column) -> Spread:
    """Return the error of the total, from how far each block is from the whole run's seconds for its work."""
    count = min(BLOCKS, len(seconds))
    starts = np.arange(count) * len(seconds) // count
    residuals_s = np.add.reduceat(seconds - work * seconds.sum() / work.sum(), starts)
    return Spread(float(residuals_s.std(ddof=1)) * math.sqrt(count), count - 1)


def _find_scheduled_pauses(rows: _Rows, excess_s: Column) -> NDArray[np.bool_]:
    """Mark the pauses that come every so many steps throughout the run. Of several schedules, the costliest counts."""
    is_long = rows.seconds > PAUSE_FACTOR * np.median(rows.seconds)
    is_pause = is_long & (excess_s > LEAST_PAUSE_SHARE * rows.seconds.sum())
    longest = np.flatnonzero(is_pause)[np.argsort(-excess_s[is_pause])][:PAUSES_TRIED]
    best = np.zeros(len(excess_s), bool)
    for first, second in combinations(np.sort(rows.number[longest]), 2):
        period = second - first
        is_due = (rows.number - first) % period == 0
        kept = is_due & is_pause
        began_with_loop = abs(first - period) <= 1  # a pause may count for the step before it or the one after
        is_enough = kept.sum() >= LEAST_SCHEDULED or began_with_loop
        is_kept = kept.sum() >= KEPT_SCHEDULE_SHARE * is_due.sum()
        if is_enough and is_kept and excess_s[kept].sum() > excess_s[best].sum():
            best = kept
    return best
