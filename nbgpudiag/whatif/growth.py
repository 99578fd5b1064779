"""`what_if(measure="memory")`: how much memory a step adds, in a rerun without the changes and in one with them."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

from nbgpudiag.diagnose.memory_cause import ran_out
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Experiment, Growth
from nbgpudiag.record.units import size
from nbgpudiag.sandbox import plan
from nbgpudiag.sandbox.exceptions import OutOfTime
from nbgpudiag.whatif import changes
from nbgpudiag.whatif.editing.edited_source import EditedSource
from nbgpudiag.whatif.fitting.memory_trials import FREED
from nbgpudiag.whatif.growth_levels import GrowthCourse, Leak, steps_to_show
from nbgpudiag.whatif.keep_check import Checked, with_code_checked_by
from nbgpudiag.whatif.same_results import compare_results
from nbgpudiag.whatif.trials import Trial, TrialRunner

NO_GROWTH = "The run showed no steady growth of memory, so there is none to compare with."
ALIKE = 0.5  # of the run's growth. A baseline with less has not come to what adds the most
LESS = 0.5  # of the baseline's growth. More only puts the end off a little
MORE_STEPS = 4  # times as many, for growth that comes only every so many steps
HOST_NOISE_BYTES = 4 * 2**20  # by which a process varies from step to step


def compare_growth(runner: TrialRunner, blank: Experiment, leak: Leak) -> Experiment:
    """Fill in `blank`. Raises what `TrialRunner.trial` does."""
    deadline = runner.sandbox.deadline
    runner.sandbox.prepare()
    baseline = _baseline(runner, leak)
    assert baseline.rises
    steps = baseline.rises.steps
    before_bytes = _step_bytes(baseline, on_gpu=leak.on_gpu)
    if before_bytes is None or before_bytes < ALIKE * leak.step_bytes:
        reason = f"The unchanged rerun did not grow as your run did within {steps:,} steps, so it shows nothing."
        return replace(blank, verdict="undecided", reason=reason)

    deadline.announce(blank.label)
    runner.follow_memory(_course(runner.record, steps))
    changed = runner.trial(blank.changes, deadline.left_s)
    assert changed.rises
    after_bytes = _step_bytes(changed, on_gpu=leak.on_gpu)
    if after_bytes is None or (changed.rises.steps < steps and after_bytes <= LESS * before_bytes):
        reason = f"With the change the rerun ended after {changed.rises.steps:,} of {steps:,} steps."
        return replace(blank, verdict="undecided", reason=f"{reason} {_about_other(baseline, changed, leak)}".strip())

    agreement = compare_results(runner, {}, [baseline], blank.changes, [changed])
    notes = [
        agreement.note,
        f"Measured over the first {steps:,} steps.",
        "" if leak.on_gpu else "Host memory varies by a few MB, so a small figure may be noise.",
        _about_other(baseline, changed, leak),
        changes.caution(runner.record, blank.changes),
        FREED if ran_out(runner.record) else "",
        *runner.sandbox.notes(),
    ]
    measured = replace(
        blank,
        verdict="grows-less" if after_bytes <= LESS * before_bytes else "grows",
        reason=" ".join(filter(None, notes)),
        growth=Growth("GPU" if leak.on_gpu else "host", round(before_bytes), round(after_bytes)),
        same_results=agreement.same,
    )
    if measured.verdict == "grows":
        return measured

    def check(source: EditedSource) -> Checked:
        deadline.announce("Checking the code to keep")
        edited = runner.check(blank.changes, source, deadline.left_s)
        step_bytes = _step_bytes(edited, on_gpu=leak.on_gpu)
        grows_less = step_bytes is not None and step_bytes <= LESS * before_bytes
        return Checked(edited.in_effect, None if grows_less else "With the edited source, memory still grew.")

    return with_code_checked_by(check, lambda: runner.facts, runner.sandbox.start, measured)


def _baseline(runner: TrialRunner, leak: Leak) -> Trial:
    """Rerun the unchanged cell, and again for longer while it does not grow like the run."""

    def rerun(steps: int) -> Trial:
        runner.sandbox.deadline.announce(f"As it is, for {steps:,} steps")
        runner.follow_memory(_course(runner.record, steps))
        return runner.trial({}, runner.sandbox.deadline.left_s)

    steps = steps_to_show(leak, runner.record)
    trial = rerun(steps)
    with suppress(OutOfTime):
        while trial.rises and trial.rises.steps == steps:
            if (_step_bytes(trial, on_gpu=leak.on_gpu) or 0) >= ALIKE * leak.step_bytes:
                break
            steps *= MORE_STEPS
            trial = rerun(steps)
    return trial


def _course(record: Record, steps: int) -> GrowthCourse:
    gpu_bytes = record.memory.room_bytes if record.memory else None
    host_bytes = record.host_memory.room.free_bytes if record.host_memory else record.machine.memory_free_bytes
    return GrowthCourse(steps, plan.gpu_of(record), gpu_bytes or math.inf, host_bytes or math.inf)


def _step_bytes(trial: Trial, *, on_gpu: bool) -> float | None:
    assert trial.rises
    return trial.rises.gpu_bytes if on_gpu else trial.rises.host_bytes


def _about_other(baseline: Trial, changed: Trial, leak: Leak) -> str:
    """Say so if the growth has only moved to the other memory, as by `.cpu()`."""
    before_bytes = _step_bytes(baseline, on_gpu=not leak.on_gpu) or 0
    after_bytes = _step_bytes(changed, on_gpu=not leak.on_gpu) or 0
    assert changed.rises
    added_bytes = after_bytes - before_bytes
    if added_bytes < LESS * leak.step_bytes or added_bytes * changed.rises.steps < HOST_NOISE_BYTES:
        return ""
    return f"{'Host' if leak.on_gpu else 'GPU'} memory now grows instead, by {size(after_bytes)} a step."
