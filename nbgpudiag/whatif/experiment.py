"""One what-if: baseline and change in turn, until the answer is clear or the time is up."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.diagnose.memory_cause import ran_out
from nbgpudiag.record.model import PHASES, Record
from nbgpudiag.record.results import Arm, Experiment, Report
from nbgpudiag.record.totals import Totals, main_stage
from nbgpudiag.record.units import percent
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.sandbox import plan
from nbgpudiag.sandbox.deadline import Deadline, Watcher
from nbgpudiag.sandbox.exceptions import Ended, Refused, StoppedByUser
from nbgpudiag.sandbox.sandbox import Sandbox
from nbgpudiag.whatif import caveats, changes, compile_cost, failures, time_limit
from nbgpudiag.whatif.changes import Changes
from nbgpudiag.whatif.editing.edited_source import EditedSource, values_of
from nbgpudiag.whatif.failures import Failed
from nbgpudiag.whatif.fitting.memory_trials import MemoryTrials, prepare_report
from nbgpudiag.whatif.fitting.remedy import LEFTOVERS, NO_LEFTOVERS, try_remedy, try_without_leftovers
from nbgpudiag.whatif.growth import NO_GROWTH, compare_growth
from nbgpudiag.whatif.growth_levels import MEASURE, MEMORY, find_leak
from nbgpudiag.whatif.interval import NOTICEABLE, Estimate, estimate, middle_rounds
from nbgpudiag.whatif.keep import code_to_keep
from nbgpudiag.whatif.keep_check import spare_variables, with_checked_code
from nbgpudiag.whatif.offers import growth_limit_s, refusal
from nbgpudiag.whatif.same_results import compare_results
from nbgpudiag.whatif.source_edit import Facts, Sources
from nbgpudiag.whatif.start import Start
from nbgpudiag.whatif.trials import Trial, TrialRunner, mean_throughput
from nbgpudiag.whatif.whole_loop import loop_speedup, with_evaluation

MOST_ROUNDS = 100  # only a backstop: the time limit or a clear answer ends the rounds long before
PLANNED_TRIALS = 8  # the time is divided among this many reruns, so that there are four rounds
SHORTEST_TRIAL_S = 0.7  # enough for warm-up and the timed window
NEXT_ROUND = 1.1  # rounds vary, so another is begun only if this many times the last one's duration is left
# The findings that are never named as a rerun's bottleneck: in so short a run, they mislead.
_NOT_OF_THE_LOOP = (
    FindingKind.TOO_SHORT,
    FindingKind.SLOWDOWN,
    FindingKind.MEMORY_GROWTH,
    FindingKind.MEMORY_LIMIT,
    FindingKind.GPU_UNUSED,
)


class Round(NamedTuple):
    """One unchanged rerun and one with the changes."""

    before: Trial
    after: Trial

    @property
    def speedup(self) -> float:
        return self.after.throughput / self.before.throughput


def what_if(report: Report, start: Start | None, asked: Changes, seconds: float | None, watcher: Watcher) -> Experiment:
    """Measure the changes. Without `seconds`, the limit is the one that suits the cell.

    Raises ValueError for a bad change or time limit.
    """
    options = {key: value for key, value in asked.items() if key in (MEASURE, LEFTOVERS)}
    if options not in ({}, {MEASURE: MEMORY}, {LEFTOVERS: False}):
        raise ValueError(f"Besides the changes, give either {MEASURE}={MEMORY!r} or {LEFTOVERS}=False, not {options}.")
    checked = changes.check({key: value for key, value in asked.items() if key not in options})
    result = _what_if(report, start, checked, options, seconds, watcher)
    return replace(result, changes={**result.changes, **options})


def _what_if(
    report: Report, start: Start | None, asked: Changes, options: Changes, seconds: float | None, watcher: Watcher
) -> Experiment:
    record = report.record
    if seconds is not None:
        seconds = time_limit.check(seconds)
    blank = Experiment(dict(asked), "refused", label=changes.label(record, asked))
    if LEFTOVERS in options:
        blank = replace(blank, label=f"{blank.label}, without leftovers" if asked else "without leftovers")
        if not ran_out(record):
            return replace(blank, reason=NO_LEFTOVERS)
    leak = find_leak(record) if MEASURE in options else None
    if MEASURE in options and leak is None:
        return replace(blank, reason=NO_GROWTH)
    if reason := refusal(record, start, asked):
        return replace(blank, reason=reason)
    assert start
    source = _edited_source(report, start, asked)
    growth = changes.step_growth(record, asked)
    deadline = Deadline(time_limit.CLICK_S, watcher)  # made first, since working out the limit counts against it
    deadline.seconds = seconds or _time_limit_s(record, start, asked, measures_growth=leak is not None)
    blank = replace(blank, seconds=deadline.seconds)
    if leak is None and not ran_out(record):
        blank = replace(blank, predicted=changes.predict(record, asked))
    values = changes.values(asked)
    spare = spare_variables(report, start, asked) | values_of(start, source.variables if source else ())
    # Workers need /dev/shm, which otherwise stays read-only if the user has data there.
    workers = changes.needs_loader(asked) or "workers" in str(changes.source_edits(asked))
    try:
        report = prepare_report(report)
        with Sandbox(record, start, deadline, values=values, spare=spare, growth=growth, workers=workers) as box:
            _check_are_read(values, box)
            if leak:
                return compare_growth(TrialRunner(report, box, source), blank, leak)
            if LEFTOVERS in options:
                return try_without_leftovers(MemoryTrials(report, box, source), blank)
            if ran_out(record):
                return try_remedy(MemoryTrials(report, box, source), blank)
            return compare(TrialRunner(report, box, source), blank, deadline.seconds)
    except Exception as error:
        return failures.without_result(blank, error)


def _time_limit_s(record: Record, start: Start, asked: Changes, *, measures_growth: bool) -> float:
    if measures_growth:
        return growth_limit_s(record, start)
    if ran_out(record):
        return time_limit.for_fitting(record, start)
    return time_limit.for_changes(record, start, asked)


def _edited_source(report: Report, start: Start, asked: Changes) -> EditedSource | None:
    """Make the edits that the user asked for, if any. Raises ValueError unless they give valid Python."""
    if not changes.source_edits(asked):
        return None
    facts = Facts.of(report, start)
    edits = code_to_keep(facts, changes.source_edits(asked)).edits
    try:
        return EditedSource.of(start, list(Sources(facts).documents.values()), edits)
    except SyntaxError as error:
        raise ValueError(f"With the edit, {error.filename}, line {error.lineno} is not valid: {error.msg}.") from None


def _check_are_read(variables: Changes, sandbox: Sandbox) -> None:
    for name in variables:
        if name not in sandbox.variables_read():
            plain = ", ".join(sandbox.start.plain_names()) or "no plain value"
            raise Refused(
                f"The cell never reads `{name}`, so changing it now would change nothing. Move the lines "
                f"that use it into the cell. It reads: {plain}."
            )


def compare(runner: TrialRunner, blank: Experiment, most_s: float) -> Experiment:
    """Measure `blank`'s changes, for at most `most_s` or until the sandbox's deadline, and fill in the result."""
    if changes.needs_epoch_end(blank.changes):
        runner.across_epochs = True
    if changes.source_edits(blank.changes):  # an edit may be to the evaluation
        runner.include_evaluation()
    if changes.source_edits(blank.changes) or changes.values(blank.changes):
        runner.time_whole_periods(blank.changes)
    if changes.ends_recompiles(blank.changes):
        runner.spread_recompiles()
    deadline = runner.sandbox.deadline
    reserved_s = max(0.0, deadline.left_s - most_s)
    runner.sandbox.prepare()
    trial_s = max(SHORTEST_TRIAL_S, (deadline.left_s - reserved_s) / PLANNED_TRIALS)
    rounds = _run_rounds(runner, blank, trial_s, reserved_s)
    in_training = _estimate(rounds)
    result = _for_the_loop(runner, blank.changes, in_training)
    baselines = [one.before for one in rounds]
    changed = [one.after for one in rounds]
    before, after = _arms(runner, rounds)
    if result != in_training:
        before, after = with_evaluation(before, after, changes.unchanged_share(runner.record, blank.changes))
    agreement = compare_results(runner, {}, baselines, blank.changes, changed)
    notes = _notes(runner, blank, result, rounds[0].before.record, before, after)
    notes = [*caveats.about_evaluation(runner, in_training, result), *notes]
    if agreement.note:
        notes.insert(0, agreement.note)
    measured = replace(
        blank,
        verdict=result.verdict,
        speedup=result.speedup,
        low=result.low,
        high=result.high,
        reason=" ".join(notes) or None,
        before=before,
        after=after,
        peak_bytes=_peak_bytes(runner, changed),
        same_results=agreement.same,
    )
    measured = compile_cost.with_compile_cost(runner, measured, rounds[0].after.batch)
    if result.verdict != "faster":
        return measured
    return with_checked_code(runner, measured, trial_s)


def _peak_bytes(runner: TrialRunner, trials: list[Trial]) -> int | None:
    """Return the most that the cell's own tensors held on the GPU, or None if they were not there."""
    peaks = [trial.record.memory.peak_bytes for trial in trials if trial.record.on_gpu and trial.record.memory]
    peak_bytes = max(filter(None, peaks), default=None)
    if peak_bytes is None or not runner.sandbox.in_kernel:
        return peak_bytes
    return peak_bytes - torch.cuda.memory_allocated(plan.gpu_of(runner.record))


def _notes(
    runner: TrialRunner, blank: Experiment, result: Estimate, unchanged: Record, before: Arm, after: Arm
) -> list[str]:
    """Return what the user should know about a result. `unchanged` is the record of a baseline's rerun."""
    record = runner.record
    notes = []
    if runner.sandbox.deadline.stopped:
        notes.append("Stopped early.")
    if result.verdict == "undecided":
        notes.append("The timings varied too much to tell: the machine is busy, or the reruns were few.")
    if not runner.counts_samples and changes.may_resize_batches(blank.changes):
        notes.append("The samples in a step could not be counted, so this compares steps per second.")
    notes += caveats.about_copy(record, unchanged)
    notes += caveats.about_later_steps(runner)
    notes += caveats.about_period(runner)
    notes += caveats.about_speed(runner, before, blank.predicted)
    notes += caveats.about_job(record, before, after)
    if caution := changes.caution(record, blank.changes):
        notes.append(caution)
    return notes + runner.sandbox.notes()


def _run_rounds(runner: TrialRunner, blank: Experiment, trial_s: float, reserved_s: float) -> list[Round]:
    """Return at least one round, or raise. It leaves `reserved_s` unused, and for a gain the time to check its code."""
    deadline = runner.sandbox.deadline
    rounds: list[Round] = []
    while len(rounds) < MOST_ROUNDS:
        try:
            latest = _run_round(runner, blank, len(rounds) + 1, trial_s)
        except Ended:
            if not rounds:
                raise
            break
        if not rounds:
            _check_took_effect(runner, blank.changes, latest)
        elif len({rounds[-1].before.cached, latest.before.cached, latest.after.cached}) > 1:
            # The unread files have run out. Keep the cold rounds if there are two, or else begin again warm.
            if len(rounds) > 1 or not latest.before.cached:
                break
            rounds.clear()
        rounds.append(latest)
        next_round_s = NEXT_ROUND * (latest.before.seconds + latest.after.seconds)
        so_far = _estimate(rounds)
        check_s = NEXT_ROUND * latest.after.seconds if so_far.verdict == "faster" else 0.0
        is_first = len(rounds) == 1  # it pays for imports and compiling, so the second is always tried
        if compile_cost.has_enough_rounds(blank, len(rounds), so_far.verdict):
            break
        if so_far.clear or (not is_first and next_round_s + check_s > deadline.left_s - reserved_s):
            break
    return rounds


def _run_round(runner: TrialRunner, blank: Experiment, number: int, trial_s: float) -> Round:
    """The change goes first, so that one which fails does so at once. After that the order alternates."""

    def baseline() -> Trial:
        runner.sandbox.deadline.announce(f"Round {number}: as it is")
        return runner.trial({}, trial_s)

    def changed() -> Trial:
        runner.sandbox.deadline.announce(f"Round {number}: {blank.label}{compile_cost.progress_note(blank, number)}")
        return runner.trial(blank.changes, trial_s)

    if number % 2 == 0:
        before = baseline()
        return Round(before, changed())
    try:
        after = changed()
    except Failed:
        if number == 1 and blank.changes:
            with suppress(Ended):
                baseline()  # if this fails too, the change is not to blame
        if runner.sandbox.deadline.stopped:
            raise StoppedByUser from None
        raise
    return Round(baseline(), after)


def _check_took_effect(runner: TrialRunner, asked: Changes, first: Round) -> None:
    if runner.counts_samples:
        for change, value in changes.selected(asked):
            if reason := change.had_no_effect(value, runner.record, first.before.batch, first.after.batch):
                raise Refused(reason)


def _estimate(rounds: list[Round]) -> Estimate:
    ratios = [one.speedup for one in rounds]
    return estimate(ratios, [math.hypot(before.error, after.error) for before, after in rounds])


def _for_the_loop(runner: TrialRunner, asked: Changes, in_training: Estimate) -> Estimate:
    """Count the run's evaluation as unchanged, where the reruns left it out and it alters the figure."""
    share = 0.0 if runner.whole_passes else changes.unchanged_share(runner.record, asked)
    speedup = loop_speedup(in_training.speedup, share)
    if abs(speedup / in_training.speedup - 1) < NOTICEABLE:
        return in_training
    low = loop_speedup(in_training.low, share)
    high = loop_speedup(in_training.high, share)
    return replace(in_training, speedup=speedup, low=low, high=high)


def _arms(runner: TrialRunner, rounds: list[Round]) -> tuple[Arm, Arm]:
    """Sum up both sides from the rounds that the speed-up counts, so that it is the ratio of their speeds."""
    counted = [rounds[index] for index in middle_rounds([one.speedup for one in rounds])]
    return _arm(runner, [one.before for one in counted]), _arm(runner, [one.after for one in counted])


def _arm(runner: TrialRunner, trials: list[Trial]) -> Arm:
    """Sum up one side of the comparison."""
    throughput = mean_throughput(trials)
    spans = [span for trial in trials for span in trial.record.spans if span.stage == main_stage(trial.record)]
    totals = Totals.of(spans)
    names = [name for name in PHASES if totals.phases[name] or name != "communication"]
    phases = {name: totals.share(name) / throughput for name in names}
    samples = runner.epoch_samples if runner.counts_samples else None
    epoch_s = samples / throughput if samples else None
    return Arm(throughput, phases, _bottleneck(trials, totals), epoch_s)


def _bottleneck(trials: list[Trial], totals: Totals) -> str:
    """Return the title of the median trial's first finding, or else name the largest phase."""
    by_throughput = sorted(trials, key=lambda trial: trial.throughput)
    typical = by_throughput[len(trials) // 2].record
    in_the_loop = tuple(span for span in typical.spans if span.stage != "outside")
    for finding in diagnose(replace(typical, spans=in_the_loop)):
        if finding.id not in _NOT_OF_THE_LOOP:
            return finding.title
    largest = max(PHASES, key=totals.share)
    return f"{largest.capitalize()} takes {percent(totals.share(largest))} of a step"
