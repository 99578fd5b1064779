"""Whether a change keeps the results: its first losses against the baseline's, from the same weights and seed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from nbgpudiag.record.model import Record
from nbgpudiag.record.units import number
from nbgpudiag.sandbox.exceptions import Crashed, Ended, Refused
from nbgpudiag.whatif.changes import Changes, selected
from nbgpudiag.whatif.first_losses import StepLosses
from nbgpudiag.whatif.trials import Trial, TrialRunner

Steps = Sequence[StepLosses]

# The share of the first loss that rounding may change, when the same sums are taken in another order.
ROUNDING_ON_CPU = 1e-4  # some hundred units in float32's last place
ROUNDING_ON_GPU = 1e-3  # convolutions use TF32 by default, which keeps 10 bits
ROUNDING_IN_HALF = 1e-2  # bfloat16 keeps 7 bits
GROWTH_A_STEP = 2  # each update amplifies the errors of those before it
MOST_ROUNDING = 0.05
LEAST_DIFFERENCE = 1e-7  # float32's last place at 1: a loss near zero is a difference of larger numbers
# Of five normal deviations, the largest passes this many times the largest of five others in 1 case of 400.
NOISE_TIMES = 5
LEAST_RESEEDED_STEPS = 4  # with fewer, their largest deviation says too little about the noise
MOST_NOISE = 0.1  # of the loss; more would hide any fault


@dataclass(frozen=True)
class Agreement:
    """`same` is None if the losses cannot tell. `note` is for the user, and None if there is nothing to say."""

    same: bool | None = None
    note: str | None = None
    diverges: bool = False  # with the change, a loss is NaN or infinite


class _Pair(NamedTuple):
    """The same loss in two reruns."""

    step: int  # from 0
    before: float
    after: float

    @property
    def difference(self) -> float:
        return abs(self.after - self.before)


def compare_results(
    runner: TrialRunner, base: Changes, before: list[Trial], changes: Changes, after: list[Trial]
) -> Agreement:
    """Compare trials that had `changes` with trials that had `base`.

    Where they differ and the trials do not show the noise, it makes one short rerun, if there is time.
    """
    added = [change for change, value in selected(changes) if change.key not in base or base[change.key] != value]
    baseline = before[0].losses
    changed = after[0].losses
    if (agreement := _without_comparing(baseline, changed)) is not None:
        return agreement
    pairs = _pairs(baseline, changed)
    if not pairs or any(change.alters_batches for change in added):
        return Agreement()

    rounding = max(_rounding(before[0].record), _rounding(after[0].record))
    beyond_rounding = _beyond_rounding(pairs, rounding)
    if not beyond_rounding:
        return Agreement(True, f"{_agrees(pairs)}.")

    reseeds = any(change.alters_random_numbers for change in added)
    first = beyond_rounding[0].step
    if not reseeds and baseline[first].random_state != changed[first].random_state:
        return Agreement(None, "The losses cannot be compared, since the change may draw other random numbers.")
    others: list[Steps] = [trial.losses for trial in before[1:]]
    if reseeds or not others:
        others = [_one_more(runner, base, before[0], reseeds=reseeds)]
    noise = [pair for other in others for pair in _pairs(baseline, other)]
    return _against_noise(pairs, beyond_rounding, noise, reseeded=reseeds)


def _without_comparing(baseline: Steps, changed: Steps) -> Agreement | None:
    """Return the answer if either side's losses decide it by themselves."""
    if not any(loss for step in baseline for loss in step.losses):
        return Agreement()
    if _first_not_finite(baseline) is not None:
        return Agreement(None, "Your loss is NaN or infinite even without the change, so it cannot be compared.")
    if (step := _first_not_finite(changed)) is not None:
        return Agreement(False, f"Warning: with the change, the loss is NaN or infinite at step {step + 1}.", True)
    losses = [loss for step in changed for loss in step.losses]
    if losses and not any(losses):
        return Agreement(None, "With the change every loss is zero, so the results were not compared.")
    return None


def _first_not_finite(steps: Steps) -> int | None:
    return next((index for index, step in enumerate(steps) if not all(map(math.isfinite, step.losses))), None)


def _pairs(before: Steps, after: Steps) -> list[_Pair]:
    """Pair the losses, up to the first step in which the two reruns had other batches or another number of losses."""
    pairs = []
    for index, (one, other) in enumerate(zip(before, after, strict=False)):
        if (one.samples, one.rows, len(one.losses)) != (other.samples, other.rows, len(other.losses)):
            break
        pairs += [_Pair(index, *losses) for losses in zip(one.losses, other.losses, strict=True)]
    return pairs


def _rounding(record: Record) -> float:
    if record.model.autocast:
        return ROUNDING_IN_HALF
    return ROUNDING_ON_GPU if record.on_gpu else ROUNDING_ON_CPU


def _typical_loss(pairs: list[_Pair]) -> float:
    return max(LEAST_DIFFERENCE, fmean(abs(pair.before) for pair in pairs))


def _beyond_rounding(pairs: list[_Pair], rounding: float) -> list[_Pair]:
    typical = _typical_loss(pairs)
    beyond = []
    for pair in pairs:
        share = min(MOST_ROUNDING, rounding * GROWTH_A_STEP**pair.step)
        if pair.difference > share * max(typical, abs(pair.before)) + LEAST_DIFFERENCE:
            beyond.append(pair)
    return beyond


def _one_more(runner: TrialRunner, base: Changes, like: Trial, *, reseeds: bool) -> Steps:
    """Return the losses of one more baseline, or none if it cannot be had in time."""
    deadline = runner.sandbox.deadline
    if deadline.stopped:
        return ()
    try:
        deadline.announce("Comparing the losses")
        return runner.first_losses(base, like.seconds, reseeds=reseeds)
    except (Ended, Refused, Crashed):
        return ()


def _against_noise(pairs: list[_Pair], suspects: list[_Pair], noise: list[_Pair], *, reseeded: bool) -> Agreement:
    """Judge the differences that rounding does not explain by `noise`, the pairs of two baselines."""
    noise_steps = noise[-1].step + 1 if noise else 0
    if noise_steps <= (LEAST_RESEEDED_STEPS if reseeded else suspects[0].step):
        return Agreement(None, "The first losses are not the same, but the reruns were too few to rule out noise.")
    typical = _typical_loss(pairs)
    largest_noise = max(pair.difference for pair in noise)
    for pair in suspects:
        if pair.difference > NOISE_TIMES * largest_noise:
            losses = f"{pair.after:.5g} with the change, and {pair.before:.5g} without"
            return Agreement(False, f"Warning: the results differ. At step {pair.step + 1} the loss is {losses}.")

    cause = "another seed moves it" if reseeded else "two unchanged reruns differ"
    noise_text = f"{cause} by {number(100 * largest_noise / typical)} %"
    if not largest_noise <= MOST_NOISE * typical:  # NaN is too much as well
        return Agreement(None, f"The loss is too noisy to compare: {noise_text}.")
    largest = max(pair.difference for pair in pairs)
    return Agreement(True, f"{_agrees(pairs)}, to {number(100 * largest / typical)} %; {noise_text}.")


def _agrees(pairs: list[_Pair]) -> str:
    steps = pairs[-1].step + 1
    return f"The loss agrees on the first {steps} steps" if steps > 1 else "The loss agrees on the first step"
