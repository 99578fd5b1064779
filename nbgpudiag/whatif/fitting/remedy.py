"""What-ifs after the cell has run out of memory: which are offered, and whether the cell fits with one."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from nbgpudiag.diagnose.memory_cause import MemoryCause, find_cause, smaller_step_helps
from nbgpudiag.diagnose.sizing import batch_size_of
from nbgpudiag.record.memory import deletion_line
from nbgpudiag.record.results import Experiment, Growth, Offer, Report
from nbgpudiag.record.units import size
from nbgpudiag.sandbox.exceptions import Ended
from nbgpudiag.whatif import changes, memory_offers, offers, time_limit
from nbgpudiag.whatif.fitting.accumulation import with_accumulation
from nbgpudiag.whatif.fitting.memory_rerun import MemoryTrial
from nbgpudiag.whatif.fitting.memory_trials import BEYOND_FAILURE, ENDS_DEBUG, FREED, MemoryTrials
from nbgpudiag.whatif.fitting.room import NEGLIGIBLE_SHARE
from nbgpudiag.whatif.growth_levels import MEASURE, MEMORY, rise_a_step
from nbgpudiag.whatif.proposals.buttons import NO_BUTTON
from nbgpudiag.whatif.start import Start

LEFTOVERS = "leftovers"  # the argument of `what_if`
NO_LEFTOVERS = "The cell did not run out of GPU memory, so leaving out what earlier cells left would show nothing."
REPEATING_SHARE = 0.5  # of the time limit, that reaching the failure may take; the rest starts the process
_QUESTION = "Does it fit with this?"
_WHY_NONE = {
    MemoryCause.TOO_LARGE: "Smaller steps would not cure this, and only you can choose another model or optimizer.",
    MemoryCause.OTHER_PROCESS: "A rerun cannot take memory from another process or library.",
    MemoryCause.UNKNOWN: "The cause is unknown, so there is no change to try.",
}


def offer_remedies(report: Report, start: Start | None, *, edits: bool) -> list[Offer]:
    """Return the buttons of a run that ran out of memory. A change that only makes steps faster has none."""
    record = report.record
    buttons = [(change.key, button) for change in changes.ALL if (button := change.remedy(report))]
    found = []
    if start and edits:
        with suppress(Exception):  # source that cannot be analysed costs only this button
            found += _for_the_cause(report, start)
    for key, button in sorted(buttons, key=lambda entry: entry[1].position):
        asked = {key: button.value}
        caution = changes.caution(record, asked)
        offer = Offer(button.name, asked, _QUESTION, caution=caution, primary=bool(button.answers))
        if reason := offers.refusal(record, start, asked) or button.useless:
            found.append(replace(offer, refusal=reason))
        elif start:
            caution = " ".join([caution or "", ENDS_DEBUG, *offers.sandbox_cautions(record, start)]).strip()
            found.append(replace(offer, caution=caution, seconds=time_limit.for_fitting(record, start)))
    can_press = [offer for offer in found if not offer.refusal]
    has_no_batch = offers.refusal(record, start, {"batch_size": 1}) is not None  # so What fits is off
    if has_no_batch and can_press and not any(offer.primary for offer in can_press):
        found[found.index(can_press[0])] = replace(can_press[0], primary=True)
    return found


def _for_the_cause(report: Report, start: Start) -> list[Offer]:
    """Return the button that takes away what filled the card, or says why there is none."""
    record = report.record
    cause = find_cause(record)
    seconds = time_limit.for_fitting(record, start)
    asked: dict[str, Any] = {}
    if cause == MemoryCause.LEFTOVERS:
        offer = Offer("Without leftovers", {LEFTOVERS: False}, "Does it fit then?", caution="Deletes no variable.")
    elif cause in (MemoryCause.GROWTH, MemoryCause.EVALUATION_GRAPH):
        change, button = memory_offers.button_for(report.findings[0], report, start)
        if button.useless:
            return [Offer(button.name, {}, refusal=button.useless, primary=True)]
        asked = {change.key: button.value}
        offer = Offer(button.name, asked, button.detail, caution=button.caution or changes.caution(record, asked))
        if cause == MemoryCause.GROWTH and (1 + BEYOND_FAILURE) * record.wall_s > REPEATING_SHARE * seconds:
            offer = replace(offer, changes={**asked, MEASURE: MEMORY})  # no rerun gets as far as the failure
            seconds = offers.growth_limit_s(record, start)
    elif cause in _WHY_NONE and not smaller_step_helps(record):
        return [Offer(NO_BUTTON, {}, refusal=_WHY_NONE[cause], primary=True)]
    else:
        return []
    if reason := offers.refusal(record, start, asked):
        return [replace(offer, refusal=reason, primary=True)]
    caution = " ".join([offer.caution or "", ENDS_DEBUG, *offers.sandbox_cautions(record, start)])
    return [replace(offer, caution=caution, primary=True, seconds=seconds)]


def try_without_leftovers(trials: MemoryTrials, blank: Experiment) -> Experiment:
    """Fill in `blank` from reruns with the room that deleting the leftovers would give. The run is the baseline."""
    room = trials.room
    owners = trials.record.memory.owners if trials.record.memory else ()
    large = [owner for owner in owners if owner.leftover and owner.bytes >= NEGLIGIBLE_SHARE * room.bytes]
    names = {name for owner in large for name in owner.held_by}
    gone = [owner for owner in room.held if owner.held_by and names.issuperset(owner.held_by)]
    trials.room = replace(room, held=tuple(owner for owner in room.held if owner not in gone))
    trials.prepare()
    trials.sandbox.deadline.announce(blank.label)
    trial = trials.trial(blank.changes)
    if not (trial.ran_out or trial.is_whole_cell) and trial.progress.samples <= trials.samples_of_run:
        trials.go_beyond_the_run()
        trial = trials.trial(blank.changes)
    if trial.ran_out:
        return _still_runs_out(trials, blank, trial)
    result = _fitting(trials, blank, trial, notes=[])
    first = "The leftovers are gone now, so run the cell again."
    if gone:
        first = f"Run `{deletion_line(gone)}`, which frees {size(sum(owner.bytes for owner in gone))}."
    return replace(result, reason=f"{first} {result.reason}")


def try_remedy(trials: MemoryTrials, blank: Experiment) -> Experiment:
    """Fill in `blank`. Raises what `MemoryTrials.trial` does."""
    trials.prepare()
    if not trials.meets_the_error():
        reason = (
            "The unchanged cell did not run out of memory in a rerun, so there is nothing to compare with. "
            f"Memory may have been freed since: run the cell again. {FREED}"
        )
        return replace(blank, verdict="undecided", reason=reason)
    assert trials.failed
    trials.go_beyond(trials.failed)
    trials.sandbox.deadline.announce(blank.label)
    trial = trials.trial(blank.changes)
    if trial.ran_out:
        return _still_runs_out(trials, blank, trial)
    step_bytes = rise_a_step(trial.progress.levels)
    if trial.progress.still_rises and not trial.is_whole_cell:
        reason = f"That only puts the error off: memory still grows by {size(step_bytes)} a step. {FREED}"
        return replace(blank, verdict="failed", reason=reason)
    return _fitting(trials, blank, trial, _about_growth(trials, step_bytes))


def _about_growth(trials: MemoryTrials, step_bytes: float | None) -> list[str]:
    """Say what a step adds now, and which variable still holds the run's growth."""
    assert trials.failed
    memory = trials.record.memory
    before_bytes = rise_a_step(trials.failed.progress.levels)
    if memory is None or not memory.grown_bytes:
        return []
    notes = []
    if before_bytes and step_bytes is not None:
        notes.append(f"{Growth('GPU', round(before_bytes), round(step_bytes))}.")
    held = {owner.name for owner in trials.room.held if owner.bytes >= NEGLIGIBLE_SHARE * trials.room.bytes}
    for owner in memory.owners:
        if owner.grows and owner.name in held:
            notes.append(f"Empty `{owner.name}` before you run the cell again.")
    return notes


def _still_runs_out(trials: MemoryTrials, blank: Experiment, trial: MemoryTrial) -> Experiment:
    sentences = ["The GPU still runs out of memory.", trials.describe_failure(trial)]
    if smaller_step_helps(trials.record):
        search = ": `fit_batch()` finds the largest that fits" if trials.record.loaders else ""
        sentences.append(f"Try it with a smaller batch{search}.")
    return replace(blank, verdict="failed", reason=" ".join([*sentences, FREED]))


def _fitting(trials: MemoryTrials, blank: Experiment, trial: MemoryTrial, notes: list[str]) -> Experiment:
    if trials.room.old_results:
        trials.needs_deletion = True
        with suppress(Ended):
            trials.needs_deletion = trials.fits_beside_old_results(blank.changes) is None
    result = trials.fitting(blank, trial, notes)
    if "batch_size" not in blank.changes:
        return result
    return with_accumulation(result, trials.facts(trial), batch_size_of(trials.record), blank.changes["batch_size"])
