"""One what-if: baseline and change in turn, until the answer is clear or the time is up."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from time import perf_counter
from typing import Any

from nbgpudiag.diagnose.findings import diagnose
from nbgpudiag.record.model import PHASES
from nbgpudiag.record.results import Arm, Experiment, Report
from nbgpudiag.record.totals import Totals, main_stage, stage_totals
from nbgpudiag.record.units import duration, number, percent
from nbgpudiag.whatif.changes import Changes, caution, check, label, needs_epoch_end, predict
from nbgpudiag.whatif.interval import Estimate, estimate
from nbgpudiag.whatif.keep import Facts, code_to_keep
from nbgpudiag.whatif.offers import refusal
from nbgpudiag.whatif.progress import Refused, Unrestored, Unwatched, Watcher
from nbgpudiag.whatif.start import Start
from nbgpudiag.whatif.trials import Bench, Failed, Stopped, Trial, bench, mean_throughput

CLICK_S = 17.0  # of the promised 20; the rest is for putting everything back
WINDOW_S = 0.5
MOST_ROUNDS = 30
UNSURE = 1.4  # an interval this wide says little
UNLIKE = 1.5  # a baseline this much faster or slower than the run is pointed out
STOPPED = "Stopped before one round had finished."


def what_if(report: Report, start: Start | None, changes: Changes, watcher: Watcher | None) -> Experiment:
    changes, deadline = check(changes), perf_counter() + CLICK_S
    blank = Experiment(changes, "refused", label=label(report.record, changes))
    if reason := refusal(report.record, start, changes):
        return replace(blank, reason=reason)
    blank = replace(blank, predicted=predict(report.record, changes))
    try:
        with bench(report, start, watcher or Unwatched(), changes.get("variables")) as table:
            if unread := [name for name in changes.get("variables", ()) if name not in table.box.snapshot.reach.read]:
                plain = ", ".join(table.box.start.plain_names()) or "no plain value"
                raise Refused(
                    f"The cell never reads `{unread[0]}`, so changing it now would change nothing. Move the lines "
                    f"that use it into the cell. It reads: {plain}."
                )
            return compare(table, blank, deadline)
    except Exception as error:
        return without_result(blank, error)


def without_result(blank: Experiment, error: Exception) -> Experiment:
    if isinstance(error, Unrestored):
        raise error
    reason = STOPPED if isinstance(error, Stopped) else str(error)
    if not isinstance(error, Refused | Failed | Stopped):
        reason = (
            f"nbgpudiag could not make the rerun ({error!r}). Your state is as it was. Please report this as a bug."
        )
    return replace(blank, verdict="refused" if isinstance(error, Refused) else "failed", reason=reason)


def compare(table: Bench, blank: Experiment, deadline: float) -> Experiment:
    """The change goes first, so that one which fails does so at once; after that the order alternates."""
    changes, began = blank.changes, perf_counter()
    table.share = lambda: min(1.0, (perf_counter() - began) / max(1.0, deadline - began))
    table.across_epochs |= needs_epoch_end(changes)
    before: list[Trial] = []
    after: list[Trial] = []
    notes: list[str] = []
    most_s, result = max(0.7, (deadline - began) / 8), None
    while len(after) < MOST_ROUNDS:
        pair = {}
        try:
            for changed in (True, False) if len(after) % 2 == 0 else (False, True):
                table.status = f"Round {len(after) + 1}: {blank.label if changed else 'as it is'}"
                pair[changed] = table.trial(changes if changed else {}, WINDOW_S, most_s)
        except Stopped:
            if not after:
                raise
            notes.append("Stopped early.")
            break
        if not after:
            _check_batch(table, changes, pair[False], pair[True])
            deadline += min(pair[False].preamble_s, pair[True].preamble_s)  # that much is promised on top
        elif pair[False].cached != before[-1].cached or pair[False].cached != pair[True].cached:
            if len(after) > 1 or not pair[False].cached:  # the unread files have run out
                break
            before, after = [], []
        before.append(pair[False])
        after.append(pair[True])
        result = _estimate(before, after)
        if result.clear or perf_counter() + 1.1 * (pair[False].seconds + pair[True].seconds) > deadline:
            break
    assert result
    if not table.counts_samples and ({"batch_size", "variables"} & changes.keys()):
        notes.append("The samples in a step could not be counted, so this compares steps per second.")
    if result.verdict == "no-difference" and result.high > UNSURE * result.low:
        notes.append("The timings varied too much to tell: the machine is busy, or the reruns were few. Try again.")
    old, new = _arm(table, before), _arm(table, after)
    text, place = code_to_keep(_facts(table), changes) if result.verdict == "faster" else (None, None)
    notes += [*_fairness(table, blank, old), *_epochs(table, old, new), caution(table.record, changes) or ""]
    figures: dict[str, Any] = {"speedup": result.speedup, "low": result.low, "high": result.high}
    reason = " ".join(filter(None, notes)) or None
    return replace(
        blank, verdict=result.verdict, reason=reason, code=text, code_at=place, before=old, after=new, **figures
    )


def _facts(table: Bench) -> Facts:
    cell = table.box.start.cell
    return Facts(
        table.record, table.findings, cell.sources(), cell.source, table.loader_names, table.made_at, table.packages
    )


def _estimate(before: list[Trial], after: list[Trial]) -> Estimate:
    pairs = list(zip(before, after))
    return estimate([b.throughput / a.throughput for a, b in pairs], [math.hypot(a.error, b.error) for a, b in pairs])


def _check_batch(table: Bench, changes: Changes, before: Trial, after: Trial) -> None:
    asked = changes.get("batch_size", 0)
    differs = asked and table.loader and asked != table.loader.batch_size and abs(asked / before.batch - 1) > 0.2
    if differs and table.counts_samples and abs(after.batch / before.batch - 1) < 0.02:
        raise Refused(
            f"The batches stayed at {number(after.batch)} samples: the sampler fixed them when it was made, or they "
            "hold all of the data. Build the loader inside the cell from a variable, and try variables={'NAME': value}."
        )


def _arm(table: Bench, trials: list[Trial]) -> Arm:
    throughput = mean_throughput(trials)
    totals = Totals.of(span for t in trials for span in t.record.spans if span.stage == main_stage(t.record))
    phases = {
        name: totals.share(name) / throughput for name in PHASES if totals.phases[name] or name != "communication"
    }
    typical = sorted(trials, key=lambda trial: trial.throughput)[len(trials) // 2].record
    # What the cell does before its loop, and trends, look large in so short a run.
    findings = diagnose(replace(typical, spans=tuple(span for span in typical.spans if span.stage != "outside")))
    found = next((f for f in findings if f.id not in ("too-short", "slowdown", "memory-growth", "gpu-unused")), None)
    largest = max(phases, key=lambda name: phases[name])
    bottleneck = found.title if found else f"{largest.capitalize()} takes {percent(totals.share(largest))} of a step"
    samples = table.epoch_samples if table.counts_samples else None
    return Arm(throughput, phases, bottleneck, samples / throughput if samples else None)


def _fairness(table: Bench, blank: Experiment, baseline: Arm) -> list[str]:
    """Where the baseline is not the run that the user saw."""
    notes, record, recorded = [], table.record, table.loop
    for name in table.box.moved:
        notes.append(f"`{name}` has been rebound since the run; the rerun used the value that the run had.")
    evaluating = stage_totals(record, "evaluation").seconds if table.training else 0.0
    if not table.whole_passes and evaluating > 0.15 * (evaluating + recorded.seconds):
        notes.append(
            f"Evaluation, {percent(evaluating / (evaluating + recorded.seconds))} of the loop, is not in this figure."
        )
    if not recorded.throughput or not table.counts_samples:
        return notes
    rates = f"{number(baseline.throughput)} samples/s, against {number(recorded.throughput)} in the run"
    if table.waits_for_files and baseline.phases["data"] * 2 < recorded.phases["data"] / recorded.samples:
        gain = f", and should gain about {blank.predicted:.1f}× from this change" if blank.predicted else ""
        notes.append(
            f"The files are cached now: the baseline made {rates}. A fresh job will see the run's speed{gain}."
        )
    elif baseline.throughput > UNLIKE * recorded.throughput:
        notes.append(
            f"The baseline made {rates}: caches are warm, and a short rerun has no loggers, output or late "
            "checkpoints. The whole cell will gain less."
        )
    elif baseline.throughput * UNLIKE < recorded.throughput and not table.whole_passes:
        notes.append(f"The baseline made only {rates}, so the machine is busier now.")
    return notes


def _epochs(table: Bench, old: Arm, new: Arm) -> list[str]:
    ends_at = table.record.machine.job_ends_at
    if not (ends_at and old.epoch_s and new.epoch_s) or (left_s := ends_at - time.time()) <= 0:
        return []
    epochs = f"{number(left_s / old.epoch_s)} epochs as it is, and {number(left_s / new.epoch_s)} with the change"
    return [f"The job has {duration(left_s)} left: {epochs}."]
