"""Which buttons a run gets."""

from __future__ import annotations

from functools import partial

from nbgpudiag.present.summary import promise, tried
from nbgpudiag.present.widgets import Choice
from nbgpudiag.record.results import Offer
from nbgpudiag.record.units import duration
from nbgpudiag.run import Run
from nbgpudiag.whatif import time_limit, tracing
from nbgpudiag.whatif.offers import refusal, sandbox_cautions

WORTH_POINTING_AT = 1.15  # predictions are good to about a quarter, so a smaller gain is no recommendation
LONGER = 3  # times the time, which narrows an interval by about half once the start is paid for
TRACED_STEPS = 5


def choices(run: Run) -> list[Choice]:
    if run.start is None:
        return []
    offers = run.offers()
    possible = [offer for offer in offers if offer.primary and not offer.refusal]
    best = max(possible, key=lambda offer: offer.predicted or 0.0, default=None)
    buttons = [_what_if(run, offer, is_best=offer is best) for offer in offers]
    if not any(button.action for button in buttons):
        return buttons
    caution = " ".join(sandbox_cautions(run.record, run.start))
    tune_s = time_limit.for_tune(run.record, run.start)
    lines = [f"Finds the best combination, in up to {duration(tune_s)}", caution]
    buttons.append(Choice("Tune", lines, partial(run.tune, tune_s)))
    if run.record.on_gpu and not run.record.member:
        is_limit = run.findings[0].id in ("gpu-bound", "launch-bound")
        trace_s = tracing.limit_s(run.record, run.start, TRACED_STEPS)
        lines = [f"Shows what the GPU is doing, in up to {duration(trace_s)}", caution]
        buttons.append(Choice("Trace kernels", lines, partial(run.trace, TRACED_STEPS), primary=is_limit))
    return [*buttons, *_measure_longer(run, caution)]


def _what_if(run: Run, offer: Offer, is_best: bool) -> Choice:
    if offer.refusal:
        return Choice(offer.name, [offer.refusal], None, offer.primary)
    action = partial(run.what_if, seconds=offer.seconds, **offer.changes)
    is_recommended = is_best and (offer.predicted or 0.0) >= WORTH_POINTING_AT
    return Choice(offer.name, [promise(offer), offer.caution or ""], action, offer.primary, is_recommended)


def _measure_longer(run: Run, caution: str) -> list[Choice]:
    """A button if the latest experiment was undecided."""
    latest = run.experiments[-1] if run.experiments else None
    if not latest or latest.verdict != "undecided" or not latest.seconds or refusal(run.record, run.start, {}):
        return []
    seconds = LONGER * latest.seconds
    is_search = latest.label == "Tune"  # it ended before it had found anything to compare
    action = partial(run.tune, seconds) if is_search else partial(run.what_if, seconds=seconds, **latest.changes)
    return [Choice("Measure longer", [f"{tried(latest)}, for up to {duration(seconds)}", caution], action)]
