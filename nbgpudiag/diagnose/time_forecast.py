"""When the loop will end: the steps that its plan leaves, at the speed and with the pauses seen so far."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from nbgpudiag.diagnose.memory_forecast import job_left_s
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Loader, Record, Span
from nbgpudiag.record.plan import Forecast, Plan

LEAST_STEPS = 3  # after the warm-up; fewer say nothing of the speed
LEAST_PASSES = 6  # with these, taking the pass under way as half done errs by under 10 %
LEAST_MARGIN = 0.1  # a shared machine's speed drifts by about this much within minutes
UNSEEN_EPOCH_END = 0.25  # of the training's time: what evaluation and a checkpoint often add
LEAST_ENERGY_S = 3.0  # NVML's counter moves in steps, and follows the load with a delay


class _Epochs(NamedTuple):
    steps: float | None  # in each
    ended: int


class _Costs(NamedTuple):
    """Seconds for each training step."""

    training_s: float
    pauses_s: float  # evaluation, checkpoints and whatever else comes between steps
    drift: float  # the relative difference between the two halves of the training so far


def forecast(record: Record) -> Forecast:
    """Return the forecast of a run so far. A finished run's total is the time that it took."""
    plan = record.plan or Plan()
    done = sum(span.steps for span in record.spans if span.stage in ("training", "warm-up"))
    epochs = _epochs(record, plan, done)
    costs = _costs(record, epochs)
    expected = Forecast(energy_j=_energy_j(record), has_seen_epoch_end=epochs.ended > 0)
    if costs and epochs.steps:
        expected = replace(expected, epoch_s=epochs.steps * (costs.training_s + costs.pauses_s))

    planned = _planned_steps(plan, epochs)
    if record.outcome == "finished":
        fits_job = True if job_left_s(record) else None
        wall_s = record.wall_s
        expected = replace(expected, total_s=wall_s, low_s=wall_s, high_s=wall_s, fits_job=fits_job)
    elif costs and planned and planned >= done:
        expected = replace(expected, may_stop_early=plan.may_stop_early)
        expected = _with_total(expected, record, costs, epochs, steps_left=planned - done)
        expected = _with_job(expected, record)
    if expected.energy_j and expected.total_s:
        return replace(expected, total_energy_j=expected.energy_j * expected.total_s / record.wall_s)
    return expected


def _steps_a_batch(batches: int, done: int) -> float:
    """Return the training steps for each batch, or exactly 1 if the two counts differ by one at most.

    A batch may have been fetched for a step that has not ended, and the warm-up may hold a step of evaluation.
    """
    return 1.0 if abs(batches - done) <= 1 else done / batches


def _epochs(record: Record, plan: Plan, done: int) -> _Epochs:
    loader = main_loader(record)
    if loader is None or not loader.training or not loader.batches:
        ended = max(0, done - 1) // plan.epoch_steps if plan.epoch_steps else 0
        return _Epochs(plan.epoch_steps, ended)
    ended = loader.passes - 1
    batches: float | None = loader.length
    if ended and loader.batches < (loader.length or math.inf) * ended:  # of unknown length, or left early
        batches = _mean_pass(loader, is_finished=record.outcome == "finished")
    if not batches:
        return _Epochs(None, ended)
    return _Epochs(batches * _steps_a_batch(loader.batches, done), ended)


def _mean_pass(loader: Loader, *, is_finished: bool) -> float | None:
    """Return the mean batches in a pass. A pass that is under way counts as half of one."""
    if is_finished:
        return loader.batches / loader.passes
    return loader.batches / (loader.passes - 0.5) if loader.passes >= LEAST_PASSES else None


def _planned_steps(plan: Plan, epochs: _Epochs) -> float | None:
    if plan.steps or not plan.passes:
        return plan.steps
    return plan.passes * epochs.steps if epochs.steps else None


def _costs(record: Record, epochs: _Epochs) -> _Costs | None:
    training = [span for span in record.spans if span.stage == "training"]
    steps = sum(span.steps for span in training)
    if steps < LEAST_STEPS:
        return None
    last_s = training[-1].start_s
    later = [span for span in record.spans if span.start_s > training[0].start_s]
    if record.outcome == "finished":  # what follows the loop is no part of an epoch
        later = [span for span in later if span.stage == "evaluation" or span.start_s < last_s]
    pauses_s = sum(span.seconds for span in later if span.stage != "training")
    pauses_s += sum(sum(span.stalls.values()) for span in training)
    # Pauses come at an epoch's end, so the steps of the epoch under way have not had theirs.
    paused_for = epochs.steps * epochs.ended if epochs.steps and record.outcome != "finished" else 0
    return _Costs(_step_s(training), pauses_s / (paused_for or steps), _drift(training))


def _step_s(spans: list[Span]) -> float:
    """Return the mean without rare long pauses."""
    seconds = sum(span.seconds - sum(span.stalls.values()) for span in spans)
    return seconds / max(1, sum(span.steps for span in spans))


def _drift(training: list[Span]) -> float:
    middle = len(training) // 2
    if not middle or not _step_s(training):
        return 0.0
    return abs(_step_s(training[middle:]) - _step_s(training[:middle])) / _step_s(training)


def _with_total(expected: Forecast, record: Record, costs: _Costs, epochs: _Epochs, steps_left: float) -> Forecast:
    training_s = steps_left * costs.training_s
    pausing_steps = steps_left
    if epochs.steps and epochs.ended:
        pausing_steps = math.ceil(steps_left / epochs.steps) * epochs.steps
    left_s = training_s + pausing_steps * costs.pauses_s
    factor = 1 + max(LEAST_MARGIN, costs.drift)
    unseen_s = UNSEEN_EPOCH_END * training_s if epochs.steps and not epochs.ended else 0.0
    return replace(
        expected,
        total_s=record.wall_s + left_s,
        low_s=record.wall_s + left_s / factor,
        high_s=record.wall_s + left_s * factor + unseen_s,
    )


def _with_job(expected: Forecast, record: Record) -> Forecast:
    left_s = job_left_s(record)
    if left_s is None or expected.total_s is None:
        return expected
    needed_s = expected.total_s - record.wall_s if record.outcome == "running" else expected.total_s
    if needed_s <= left_s:
        return replace(expected, fits_job=True)
    return replace(expected, fits_job=False, needed_speedup=needed_s / left_s)


def _energy_j(record: Record) -> float | None:
    drawn = [card.energy_j for card in record.cards if card.in_use]
    if not drawn or None in drawn or record.wall_s < LEAST_ENERGY_S:
        return None
    return sum(filter(None, drawn))
