"""Checking the code to keep, by a rerun of the edited source without the changes' own patches."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from nbgpudiag import frameworks
from nbgpudiag.record.results import Experiment, Report
from nbgpudiag.record.speedups import times
from nbgpudiag.sandbox.exceptions import Crashed, MovedToHost, OutOfTime, Refused, StoppedByUser
from nbgpudiag.sandbox.state.cell_start import CellStart
from nbgpudiag.whatif import changes
from nbgpudiag.whatif.changes import Changes
from nbgpudiag.whatif.editing.edited_source import EditedSource, needed_variables, values_of
from nbgpudiag.whatif.editing.history import Lines
from nbgpudiag.whatif.failures import Failed
from nbgpudiag.whatif.keep import CodeToKeep, code_to_keep, with_code
from nbgpudiag.whatif.source_edit import Facts, Sources, lines_of
from nbgpudiag.whatif.start import Start
from nbgpudiag.whatif.trials import Trial, TrialRunner

ABOUT_AS_FAST = 0.85  # of the measured speed. One short rerun varies by about 10 %
MOST_RERUNS = 2  # of code that seems slower than that; the faster counts, since a busy machine only adds time
MOST_LOADER_CALLS = 3  # that are tried, where several may have made the loader: training, validation and test
NO_EFFECT = "The likeliest line was edited in a rerun, but that did not make the change."


class Checked(NamedTuple):
    """What a rerun of edited source showed."""

    in_effect: bool  # it made the changes
    fault: str | None  # why it is not as good as what was measured


Check = Callable[[EditedSource], Checked]


def spare_variables(report: Report, start: Start, asked: Changes | None) -> dict[str, Any]:
    """Return the variables that a check may need besides the cell's own. `asked` is None if any change may come.

    The copy is made before any rerun has shown which loader or framework trains, so all candidates count.
    """
    names = {"torch"}
    if not (asked and changes.values(asked)):  # more code in the copy would hide that the cell never reads those
        with suppress(Exception):  # the code is then a sketch
            sources = Sources(Facts.of(report, start))
            lines = _candidate_lines(sources, asked)
            for statement in sources.history.to_run_again(lines, needed_variables(start), whole_cells=False):
                names |= statement.reads
    return values_of(start, names)


def _candidate_lines(sources: Sources, asked: Changes | None) -> list[Lines]:
    patterns = [framework.settings_call for framework in frameworks.FRAMEWORKS if framework.settings_call]
    if asked is None or any(change.needs_loader or change.may_edit_loader for change, _ in changes.selected(asked)):
        patterns.append(r"\w*Loader")
    lines = [lines_of(call) for pattern in patterns for call in sources.calls(pattern)]
    for edit in code_to_keep(sources.facts, asked or {}).edits:
        if edit.location:
            lines.append(Lines(edit.location.file, edit.location.line, edit.location.line))
    return lines


def with_checked_code(runner: TrialRunner, measured: Experiment, most_s: float) -> Experiment:
    """Give a measured experiment its code to keep, checked or else marked as a sketch. `most_s` is as in `Pace`."""

    def check(source: EditedSource) -> Checked:
        trial = _fastest(runner, measured, source, most_s)
        return Checked(trial.in_effect, None if _is_about_as_fast(trial, measured) else _slower(trial, measured))

    return with_code_checked_by(check, lambda: runner.facts, runner.sandbox.start, measured)


def with_code_checked_by(
    check: Check, find_facts: Callable[[], Facts], start: CellStart, measured: Experiment
) -> Experiment:
    """Give an experiment its code to keep, which `check` runs."""
    if any(change.keeps_no_code for change, _ in changes.selected(measured.changes)):
        return measured
    try:
        return _with_best_code(check, find_facts(), start, measured)
    except MovedToHost:
        raise
    except Exception as error:  # the measurement stands
        note = f"nbgpudiag could not write the code to keep ({error!r}). Please report this as a bug."
        return replace(measured, reason=f"{measured.reason or ''} {note}".strip())


def _with_best_code(check: Check, facts: Facts, start: CellStart, measured: Experiment) -> Experiment:
    tried: list[CodeToKeep] = []
    for choice in range(MOST_LOADER_CALLS):
        chosen = replace(facts, loader_choice=choice)
        kept = code_to_keep(chosen, measured.changes)
        if not kept.edits:
            return measured
        if kept.sketch and not tried:
            return with_code(measured, kept)
        if kept.sketch or kept in tried:
            break
        tried.append(kept)
        if result := _check(check, start, measured, chosen, kept):
            return result
    general = code_to_keep(facts.without_sources(), measured.changes)
    return with_code(measured, general._replace(sketch=NO_EFFECT)) if general.edits else measured


def _check(check: Check, start: CellStart, measured: Experiment, facts: Facts, kept: CodeToKeep) -> Experiment | None:
    """Returns None if the edits ran, but did not make the changes."""
    run_again: tuple[str, ...] = ()
    try:
        source = EditedSource.of(start, list(Sources(facts).documents.values()), kept.edits)
        run_again = source.run_again
        if changes.only_edit_source(measured.changes):  # the changed side of each round was this very code
            return with_code(measured, kept, run_again)
        in_effect, reason = check(source)
        if not in_effect:
            return None
    except MovedToHost:
        raise
    except Exception as error:
        reason = _reason_for(error)
    return with_code(measured, kept._replace(sketch=reason), run_again)


def _fastest(runner: TrialRunner, measured: Experiment, source: EditedSource, most_s: float) -> Trial:
    deadline = runner.sandbox.deadline
    deadline.announce("Checking the code to keep")
    trials = [runner.check(measured.changes, source, most_s)]
    while len(trials) < MOST_RERUNS and trials[-1].seconds < deadline.left_s:
        if not trials[-1].in_effect or _is_about_as_fast(trials[-1], measured):
            break
        trials.append(runner.check(measured.changes, source, most_s))
    return max(trials, key=lambda trial: trial.throughput)


def _is_about_as_fast(trial: Trial, measured: Experiment) -> bool:
    assert measured.after
    return trial.throughput >= ABOUT_AS_FAST * measured.after.throughput


def _slower(trial: Trial, measured: Experiment) -> str:
    assert measured.before
    gain = trial.throughput / measured.before.throughput
    return f"The edited source ran {times(gain)} as fast as yours, which falls short of the gain that was measured."


def _reason_for(error: Exception) -> str:
    if isinstance(error, OutOfTime):
        return "The time was up before the edited source had run. Pass more seconds."
    if isinstance(error, StoppedByUser):
        return "You stopped the what-if before the edited source had run."
    if isinstance(error, Crashed):
        return f"The edited source ended its process: {str(error).rstrip('.')}."
    if isinstance(error, Refused | Failed):
        return f"The edited source could not be run. {str(error).rstrip('.')}."
    if isinstance(error, SyntaxError):
        return f"The edited source is not valid Python: {error.msg}."
    return f"nbgpudiag could not run the edited source ({error!r})."
