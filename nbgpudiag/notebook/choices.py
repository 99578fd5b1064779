"""Which buttons a run gets: What fits, Free memory, its what-ifs, Tune, By layer, Trace kernels and Measure longer."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from nbgpudiag.diagnose.memory_cause import MemoryCause, find_cause, ran_out, smaller_step_helps
from nbgpudiag.freeing import free_and_describe
from nbgpudiag.present.what_if_buttons import Choice
from nbgpudiag.present.what_ifs import describe_changes, describe_offer
from nbgpudiag.record.memory import OwnerKind
from nbgpudiag.record.results import Experiment
from nbgpudiag.record.units import duration
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.run import Run
from nbgpudiag.whatif import layer_profiling, time_limit, tracing
from nbgpudiag.whatif.fitting import largest_batch
from nbgpudiag.whatif.fitting.memory_trials import ENDS_DEBUG
from nbgpudiag.whatif.offers import recommend, refusal, sandbox_cautions
from nbgpudiag.whatif.start import Start

LONGER_FACTOR = 3  # times the last time limit; this about halves an interval, as starting takes part of each limit
TRACED_STEPS = 5  # enough to average over; a trace grows with each step


def build_choices(run: Run) -> list[Choice]:
    """The run's buttons, in the order shown; none if it has no cell to rerun."""
    start = run.start
    if start is None:
        return []
    if ran_out(run.record):  # there is no speed to tune, and no step to trace
        return _out_of_memory_buttons(run, start)
    return [*_free_memory_buttons(run), *_rerun_buttons(run, start), *_what_fits_buttons(run, start)]


def _out_of_memory_buttons(run: Run, start: Start) -> list[Choice]:
    """What fits comes first, unless it cannot run and a what-if can."""
    reruns = [*_what_if_buttons(run), *_measure_longer_buttons(run, start)]
    what_fits = _what_fits_buttons(run, start)
    fixes = [button for button in reruns if button.primary and button.action]
    if not fixes or any(button.action for button in what_fits):
        return [*what_fits, *_free_memory_buttons(run), *reruns]
    others = [button for button in reruns if button not in fixes]
    folded = [replace(button, primary=False) for button in what_fits]  # so that the row does not grow
    return [*fixes, *_free_memory_buttons(run), *others, *folded]


def _what_fits_buttons(run: Run, start: Start) -> list[Choice]:
    """The button is first after a failure that a smaller batch may cure, and under More after a run that fitted."""
    record = run.record
    failed = ran_out(record)
    if not record.on_gpu or (failed and not smaller_step_helps(record)):
        return []
    if reason := largest_batch.refusal(record, start):
        return [Choice(largest_batch.LABEL, [reason], action=None)] if failed else []
    purpose = f"Finds the largest batch, in up to {duration(time_limit.for_fitting(record, start))}"
    caution = " ".join([ENDS_DEBUG if failed else "", *sandbox_cautions(record, start)]).strip()
    is_the_fix = find_cause(record) == MemoryCause.TOO_LARGE  # for other causes, the verdict advises something else
    return [Choice(largest_batch.LABEL, [purpose, caution], run.fit_batch, primary=failed, recommended=is_the_fix)]


def _free_memory_buttons(run: Run) -> list[Choice]:
    """The button is up front after memory ran out, and under More if an earlier cell's error or output holds some."""
    record = run.record
    failed = ran_out(record)
    freeable_bytes = record.memory.bytes_of(OwnerKind.TRACEBACKS, OwnerKind.OUTPUT_HISTORY) if record.memory else 0
    if not failed and not freeable_bytes:
        return []
    lines = ["Lets go of tracebacks and old outputs, and deletes no variable", "Ends %debug"]
    return [Choice("Free memory", lines, action=_free_memory, primary=failed)]


def _free_memory() -> str:
    _, description = free_and_describe()
    return description


def _rerun_buttons(run: Run, start: Start) -> list[Choice]:
    buttons = _what_if_buttons(run)
    if not any(button.action for button in buttons):
        return buttons + _layers_buttons(run, start)

    record = run.record
    caution = " ".join(sandbox_cautions(record, start))
    buttons.append(_tune_button(run, start, caution))
    buttons += _layers_buttons(run, start)
    if record.on_gpu and not record.member:
        buttons.append(_trace_button(run, start, caution))
    return buttons + _measure_longer_buttons(run, start)


def _what_if_buttons(run: Run) -> list[Choice]:
    offers = run.offers(edits=True)
    recommended = recommend(run.report, offers)
    buttons = []
    for offer in offers:
        if offer.refusal:
            button = Choice(offer.name, [offer.refusal], action=None, primary=offer.primary)
        else:
            button = Choice(
                offer.name,
                [describe_offer(offer), offer.caution or ""],
                action=partial(run.what_if, seconds=offer.seconds, **offer.changes),
                primary=offer.primary,
                recommended=offer is recommended,
            )
        buttons.append(button)
    return buttons


def _tune_button(run: Run, start: Start, caution: str) -> Choice:
    limit_s = time_limit.for_tune(run.record, start)
    purpose = f"Finds the best combination, in up to {duration(limit_s)}"
    return Choice("Tune", [purpose, caution], action=partial(run.tune, limit_s))


def _layers_buttons(run: Run, start: Start) -> list[Choice]:
    """The button takes one line beside More, or goes under More if it has a caution or a refusal to show."""
    record = run.record
    if record.model.device is None or refusal(record, start, {}):  # no model ran, or the other buttons say why not
        return []
    if reason := layer_profiling.refusal(record, start):
        return [Choice("By layer", [reason], action=None, primary=False)]
    purpose = f"What each layer costs, in up to {duration(layer_profiling.limit_s(record, start))}"
    caution = " ".join(sandbox_cautions(record, start))
    return [Choice("By layer", [purpose, caution], action=run.profile_layers, primary=False, compact=not caution)]


def _trace_button(run: Run, start: Start, caution: str) -> Choice:
    limit_s = tracing.limit_s(run.record, start, TRACED_STEPS)
    purpose = f"Shows what the GPU is doing, in up to {duration(limit_s)}"
    verdict = run.report.findings[0]
    return Choice(
        "Trace kernels",
        [purpose, caution],
        action=partial(run.trace, TRACED_STEPS),
        primary=verdict.id == FindingKind.LAUNCH_BOUND,
    )


def _measure_longer_buttons(run: Run, start: Start) -> list[Choice]:
    latest = run.experiments[-1] if run.experiments else None
    if not latest or not _needs_more_time(latest) or not latest.seconds or refusal(run.record, start, {}):
        return []
    limit_s = LONGER_FACTOR * latest.seconds
    if latest.label == "Tune":  # the search ended before it had found anything to compare
        action = partial(run.tune, limit_s)
    elif latest.label == largest_batch.LABEL:
        action = partial(run.fit_batch, seconds=limit_s)
    else:
        action = partial(run.what_if, seconds=limit_s, **latest.changes)
    purpose = f"{describe_changes(latest)}, for up to {duration(limit_s)}"
    return [Choice("Measure longer", [purpose, " ".join(sandbox_cautions(run.record, start))], action=action)]


def _needs_more_time(experiment: Experiment) -> bool:
    """Whether more time would settle it: it is undecided, or it is the best so far of a Tune that was stopped."""
    is_best_so_far = experiment.verdict == "stopped" and experiment.label.startswith("Tune: ")
    return experiment.verdict == "undecided" or is_best_so_far
