"""What-ifs after the cell has run out of memory: which are offered, and whether the cell fits with one."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from nbgpudiag.diagnose.predict import batch_size_of
from nbgpudiag.record.results import Experiment, Offer, Report
from nbgpudiag.sandbox.exceptions import Ended
from nbgpudiag.whatif import changes, offers, time_limit
from nbgpudiag.whatif.fitting.accumulation import with_accumulation
from nbgpudiag.whatif.fitting.memory_trials import ENDS_DEBUG, FREED, MemoryTrials
from nbgpudiag.whatif.start import Start


def offer_remedies(report: Report, start: Start | None) -> list[Offer]:
    """Return the buttons of a run that ran out of memory. A change that only makes steps faster has none."""
    record = report.record
    buttons = [(change.key, button) for change in changes.ALL if (button := change.remedy(report))]
    found = []
    for key, button in sorted(buttons, key=lambda entry: entry[1].position):
        asked = {key: button.value}
        caution = changes.caution(record, asked)
        offer = Offer(button.name, asked, "Does it fit with this?", caution=caution, primary=bool(button.answers))
        if reason := offers.refusal(record, start, asked) or button.useless:
            found.append(replace(offer, refusal=reason))
        elif start:
            caution = " ".join([caution or "", ENDS_DEBUG, *offers.sandbox_cautions(record, start)]).strip()
            found.append(replace(offer, caution=caution, seconds=time_limit.for_fitting(record, start)))
    return found


def try_remedy(trials: MemoryTrials, blank: Experiment) -> Experiment:
    """Fill in `blank`. Raises what `MemoryTrials.trial` does."""
    trials.prepare()
    if not trials.meets_the_error():
        reason = (
            "The unchanged cell did not run out of memory in a rerun, so there is nothing to compare with. "
            f"Memory may have been freed since: run the cell again. {FREED}"
        )
        return replace(blank, verdict="undecided", reason=reason)
    trials.sandbox.deadline.announce(blank.label)
    trial = trials.trial(blank.changes)
    if trial.ran_out:
        advice = "Try it with a smaller batch: `fit_batch()` finds the largest that fits."
        reason = f"The GPU still runs out of memory. {trials.describe_failure(trial)} {advice} {FREED}"
        return replace(blank, verdict="failed", reason=reason)
    if trials.room.old_results:
        trials.needs_deletion = True
        with suppress(Ended):
            trials.needs_deletion = trials.fits_beside_old_results(blank.changes) is None
    result = trials.fitting(blank, trial, notes=[])
    if "batch_size" not in blank.changes:
        return result
    return with_accumulation(result, trials.facts(trial), batch_size_of(trials.record), blank.changes["batch_size"])
