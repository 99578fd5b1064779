"""What to know about a comparison: chiefly, where its baseline is not the run that the user saw."""

from __future__ import annotations

import time

from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Arm
from nbgpudiag.record.speedups import times
from nbgpudiag.record.totals import stage_totals, steady
from nbgpudiag.record.units import duration, number, percent
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.whatif.changes.base import has_finding
from nbgpudiag.whatif.interval import Estimate
from nbgpudiag.whatif.trials import TrialRunner
from nbgpudiag.whatif.whole_loop import evaluation_share

UNLIKE = 1.5  # a baseline this much faster or slower than the run is beyond noise and warm caches
UNLIKE_BATCH = 2.0  # padded batches vary in size, and the last of an epoch is short
MUCH_EVALUATION = 0.15  # of the loop; with less, leaving it out changes a speed-up little
CACHED = 2.0  # loading that is this much faster than in the run comes from a cache


def about_copy(recorded: Record, copied: Record) -> list[str]:
    """A copy can silently be another program. `copied` is an unchanged rerun's record."""
    differences = []
    original = recorded.model
    copy = copied.model
    if copy.device != original.device:
        differences.append(f"it ran on {copy.device}, not on {original.device}")
    if original.parameters and copy.parameters and copy.parameters != original.parameters:
        differences.append(f"its model has {number(copy.parameters)} parameters, not {number(original.parameters)}")
    if copy.autocast != original.autocast:
        differences.append(f"it ran {'with' if copy.autocast else 'without'} mixed precision")
    if copy.compiled != original.compiled:
        differences.append(f"its model is {'compiled' if copy.compiled else 'not compiled'}")
    if batches := _batch_difference(recorded, copied):
        differences.append(batches)
    if not differences:
        return []
    return [f"The unchanged rerun differs from your run: {'; '.join(differences)}. The figure may not hold for it."]


def _batch_difference(recorded: Record, copied: Record) -> str | None:
    original = main_loader(recorded)
    copy = main_loader(copied)
    if not (original and copy):
        return None
    if original.batch_size != copy.batch_size:
        return f"its batches have {copy.batch_size} samples, not {original.batch_size}"
    if not (original.batch_bytes and copy.batch_bytes):
        return None
    smaller_bytes, larger_bytes = sorted((original.batch_bytes, copy.batch_bytes))
    if larger_bytes > UNLIKE_BATCH * smaller_bytes:
        return f"its first batch is {copy.batch_bytes / original.batch_bytes:.1f} times as large"
    return None


def about_evaluation(runner: TrialRunner, in_training: Estimate, result: Estimate) -> list[str]:
    """Say how the result treats evaluation, which the reruns do not time, if there is much of it."""
    if result != in_training:
        return [
            f"Training steps alone run {times(in_training.speedup)} as fast. The figure also counts evaluation, "
            f"{percent(evaluation_share(runner.record))} of the loop, as unchanged."
        ]
    if not runner.training or runner.whole_passes:
        return []
    evaluating_s = stage_totals(runner.record, "evaluation").seconds
    looping_s = evaluating_s + steady(runner.record).seconds
    if evaluating_s <= MUCH_EVALUATION * looping_s:
        return []
    return [f"Evaluation, {percent(evaluating_s / looping_s)} of the loop, is not in this figure."]


def about_later_steps(runner: TrialRunner) -> list[str]:
    """Say so if the cell's first steps, which the reruns time, are unlike its later ones."""
    if runner.first_model_steps:
        models = sum(model.count for model in runner.record.models)
        return [f"This is the figure for the first of your {models} models. The others may gain more or less."]
    if runner.times_compiles and _recompiled(runner.record):
        return ["This is the figure for your first steps, with their recompiles. Later ones may gain less."]
    if has_finding(runner.report, FindingKind.SLOWDOWN):
        return ["This is the figure for your first steps. Later ones are slower, and may gain more or less."]
    return []


def _recompiled(record: Record) -> bool:
    return bool(record.compiling and record.compiling.recompiles)


def about_period(runner: TrialRunner) -> list[str]:
    """Say so if a rerun was shorter than an interval that the change alters."""
    if runner.missed_period is None:
        return []
    return [
        f"A rerun timed fewer steps than the interval of {runner.missed_period:,}, "
        "so the figure may leave out what happens that rarely."
    ]


def about_speed(runner: TrialRunner, baseline: Arm, predicted: float | None) -> list[str]:
    """Say so if the baseline was much faster or slower than the profiled run."""
    recorded = steady(runner.record)
    if not recorded.throughput or not runner.counts_samples:
        return []
    if _recompiled(runner.record):  # the run's steady speed leaves that out
        return []
    rates = f"{number(baseline.throughput)} samples/s, against {number(recorded.throughput)} in the run"
    if runner.waits_for_files and baseline.phases["data"] * CACHED < recorded.phases["data"] / recorded.samples:
        gain = f", and should gain about {predicted:.1f}× from this change" if predicted else ""
        return [f"The files are cached now: the baseline made {rates}. A fresh job will see the run's speed{gain}."]
    if baseline.throughput > UNLIKE * recorded.throughput:
        return [
            f"The baseline made {rates}: caches are warm, and a short rerun has no loggers, output or late "
            "checkpoints. The change will matter less in the whole cell."
        ]
    if baseline.throughput * UNLIKE < recorded.throughput and not runner.whole_passes:
        return [f"The baseline made only {rates}: the machine is busier now, or a cache of yours is cold in the copy."]
    return []


def about_job(record: Record, before: Arm, after: Arm) -> list[str]:
    """Say how many epochs fit into the rest of a scheduler's job."""
    left_s = (record.machine.job_ends_at or 0.0) - time.time()
    if left_s <= 0 or not (before.epoch_s and after.epoch_s):
        return []
    epochs = f"{number(left_s / before.epoch_s)} epochs as it is, and {number(left_s / after.epoch_s)} with the change"
    return [f"The job has {duration(left_s)} left: {epochs}."]
