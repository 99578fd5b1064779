"""The what-if buttons of a run: sized to the machine, with a predicted gain or the reason why they are off."""

from __future__ import annotations

from nbgpudiag.diagnose.predict import preamble_s
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Offer, Report
from nbgpudiag.record.units import duration
from nbgpudiag.whatif.changes import ALL, Change, Changes, caution, obstacle, predict
from nbgpudiag.whatif.changes.base import Button
from nbgpudiag.whatif.rerun import why_not
from nbgpudiag.whatif.start import Start

LIMITS = (
    "A what-if reruns a few steps of your cell, for up to 20 s, and puts your variables, model and files back. "
    "It cannot undo network calls, or writes by native code that it does not know."
)
NOTICEABLE_S = 1.0  # a longer wait before each rerun's first step is worth a warning


def refusal(record: Record, start: Start | None, changes: Changes) -> str | None:
    """Say why a what-if with these changes would be refused, as far as that is known without trying."""
    if start and (reason := obstacle(record, changes, start.obstacles)):
        return reason
    return why_not(start)


def offers(report: Report, start: Start | None) -> list[Offer]:
    """Return the run's buttons in the order to show them. This never initializes CUDA."""
    buttons = {change: button for change in ALL if (button := change.offer(report))}
    in_order = sorted(buttons, key=lambda change: buttons[change].position)
    return [_offer(change, buttons[change], report.record, start) for change in in_order]


def _offer(change: Change, button: Button, record: Record, start: Start | None) -> Offer:
    changes = {change.key: button.value}
    notes = [caution(record, changes), _wait_note(record)]
    warning = " ".join(note for note in notes if note) or None
    if reason := refusal(record, start, changes) or button.useless:
        return Offer(button.name, changes, caution=warning, refusal=reason, primary=button.primary)
    return Offer(
        button.name,
        changes,
        detail=change.detail(button.value, record),
        predicted=predict(record, changes),
        caution=warning,
        primary=button.primary,
    )


def _wait_note(record: Record) -> str | None:
    wait_s = preamble_s(record)
    if wait_s <= NOTICEABLE_S:
        return None
    return f"Each rerun first repeats the {duration(wait_s)} before the first step."
