"""Which buttons a run gets: Free memory, its what-ifs, Tune, Trace kernels and Measure longer."""

from __future__ import annotations

from functools import partial

from nbgpudiag.freeing import free_and_describe
from nbgpudiag.present.what_ifs import describe_changes, describe_offer
from nbgpudiag.present.widgets import Choice
from nbgpudiag.record.memory import OwnerKind
from nbgpudiag.record.results import Experiment, Offer
from nbgpudiag.record.units import duration
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.run import Run
from nbgpudiag.whatif import time_limit, tracing
from nbgpudiag.whatif.offers import refusal, sandbox_cautions
from nbgpudiag.whatif.start import Start

LONGER_FACTOR = 3  # times the time, which narrows an interval by about half once the start is paid for
TRACED_STEPS = 5  # enough to average over; a trace grows with each step

_EXPLAINED_BY_KERNELS = (FindingKind.GPU_BOUND, FindingKind.LAUNCH_BOUND)


def build_choices(run: Run) -> list[Choice]:
    """The run's buttons, in the order shown; none if it has no cell to rerun."""
    start = run.start
    if start is None:
        return []
    return [*_free_memory_buttons(run), *_rerun_buttons(run, start)]


def _free_memory_buttons(run: Run) -> list[Choice]:
    """The button is up front after memory ran out, and under More if an earlier cell's error or output holds some."""
    record = run.record
    ran_out = record.failure is not None and record.failure.out_of_memory
    if not ran_out and not (record.memory and record.memory.bytes_of(OwnerKind.TRACEBACKS, OwnerKind.OUTPUT_HISTORY)):
        return []
    lines = ["Lets go of tracebacks and old outputs, and deletes no variable", "Ends %debug"]
    return [Choice("Free memory", lines, action=lambda: free_and_describe()[1], primary=ran_out)]


def _rerun_buttons(run: Run, start: Start) -> list[Choice]:
    buttons = _what_if_buttons(run)
    if not any(button.action for button in buttons):
        return buttons

    record = run.record
    caution = " ".join(sandbox_cautions(record, start))
    buttons.append(_tune_button(run, start, caution))
    if record.on_gpu and not record.member:
        buttons.append(_trace_button(run, start, caution))
    if run.experiments:
        latest = run.experiments[-1]
        if latest.verdict == "undecided" and latest.seconds and not refusal(record, start, {}):
            buttons.append(_measure_longer_button(run, latest, LONGER_FACTOR * latest.seconds, caution))
    return buttons


def _what_if_buttons(run: Run) -> list[Choice]:
    offers = run.offers()
    recommended = _choose_recommended(offers)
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


def _choose_recommended(offers: list[Offer]) -> Offer | None:
    """The first primary offer that can be pressed, if it has a predicted gain."""
    first = next((offer for offer in offers if offer.primary and not offer.refusal), None)
    return first if first and first.predicted else None


def _tune_button(run: Run, start: Start, caution: str) -> Choice:
    limit_s = time_limit.for_tune(run.record, start)
    purpose = f"Finds the best combination, in up to {duration(limit_s)}"
    return Choice("Tune", [purpose, caution], action=partial(run.tune, limit_s))


def _trace_button(run: Run, start: Start, caution: str) -> Choice:
    limit_s = tracing.limit_s(run.record, start, TRACED_STEPS)
    purpose = f"Shows what the GPU is doing, in up to {duration(limit_s)}"
    verdict = run.findings[0]
    return Choice(
        "Trace kernels",
        [purpose, caution],
        action=partial(run.trace, TRACED_STEPS),
        primary=verdict.id in _EXPLAINED_BY_KERNELS,
    )


def _measure_longer_button(run: Run, undecided: Experiment, limit_s: float, caution: str) -> Choice:
    if undecided.label == "Tune":  # the search ended before it had found anything to compare
        action = partial(run.tune, limit_s)
    else:
        action = partial(run.what_if, seconds=limit_s, **undecided.changes)
    purpose = f"{describe_changes(undecided)}, for up to {duration(limit_s)}"
    return Choice("Measure longer", [purpose, caution], action=action)
