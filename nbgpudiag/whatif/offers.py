"""The what-if buttons of a run: sized to the machine, with a predicted gain or the reason why they are off."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from nbgpudiag.diagnose.sizing import preamble_s
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Finding, Offer, Report
from nbgpudiag.record.units import duration
from nbgpudiag.record.vocabulary import HEALTHY_KINDS, FindingKind
from nbgpudiag.sandbox import parking, plan, sandbox
from nbgpudiag.whatif import time_limit
from nbgpudiag.whatif.changes import (
    ALL,
    Change,
    Changes,
    caution,
    kernel_obstacle,
    obstacle,
    prediction,
    selected,
    step_growth,
)
from nbgpudiag.whatif.changes.base import Button
from nbgpudiag.whatif.changes.cached_batch import CachedBatch
from nbgpudiag.whatif.growth_levels import MEASURE, MEMORY, find_leak, steps_to_show
from nbgpudiag.whatif.line_offers import LOADING_KINDS, LineButtons
from nbgpudiag.whatif.prediction import ACCURACY, Prediction, is_worthwhile
from nbgpudiag.whatif.start import Start

GROWTH_RERUNS = 3  # as it is, with the change, and with the code to keep
NOTICEABLE_S = 1.0  # a longer wait before each rerun's first step is worth a warning
ROOM_UP_FRONT = 1  # what-ifs that fit in one row of any usual width, beside Tune and By layer or Trace kernels
_NO_GAIN = ("slower", "no-difference", "failed", "refused")


class _Candidate(NamedTuple):
    change: Change
    button: Button
    expected: Prediction | None
    finding: int | None  # for a button that is shown up front, the rank of the first finding that it answers
    measures_growth: bool = False

    @property
    def gain(self) -> float | None:
        return self.expected.gain if self.expected else None


def invitation(record: Record, start: Start) -> str:
    """What to know before pressing any of the buttons."""
    limit = duration(time_limit.for_what_if(record, start, 1.0))
    text = f"A what-if reruns a few steps of your cell on a copy, for up to {limit}."
    if reason := plan.kernel_reason(record, start):
        return (
            f"{text} {reason}, so that happens inside the kernel, where it is less protected: the system does not "
            "block unknown writers, and the time limit may be overrun."
        )
    if not plan.is_confined():
        return f"{text} Your variables and model stay as they are. {sandbox.UNCONFINED}"
    return f"{text} Your variables, model and files stay as they are, and nothing is uploaded."


def refusal(record: Record, start: Start | None, changes: Changes) -> str | None:
    """Say why a what-if with these changes would be refused, as far as that is known without trying."""
    if start is None:
        return sandbox.obstacle(start)
    if reason := obstacle(record, changes, start.obstacles) or sandbox.obstacle(start):
        return reason
    if plan.kernel_reason(record, start) and (reason := kernel_obstacle(changes)):
        return reason
    if plan.cannot_fit_beside(record, start):
        return parking.obstacle()
    return None


def offers(report: Report, start: Start | None, *, edits: bool = True) -> list[Offer]:
    """Return the run's buttons in the order to show them. This never initializes CUDA.

    The primary ones answer a finding. They come in the findings' order, and then by their predicted gain.
    """
    candidates = [_candidate(change, button, report) for change in ALL if (button := change.offer(report))]
    if start and edits:
        with suppress(Exception):  # source that cannot be analysed costs only these buttons
            candidates = _with_line_buttons(candidates, report, start)
    return [_offer(candidate, report.record, start) for candidate in sorted(_within_room(candidates), key=_place)]


def recommend(report: Report, shown: list[Offer]) -> Offer | None:
    """Return the offer to highlight: the first up front, if the verdict advises it and it is expected to gain.

    A healthy loop has nothing to fix, and a measurement that found no gain overrules the prediction.
    """
    verdict = report.findings[0]
    first = next((offer for offer in shown if offer.primary and not offer.refusal), None)
    if first is None or (first.predicted or 0.0) < ACCURACY or verdict.id in HEALTHY_KINDS:
        return None
    buttons = [change.offer(report) for change, _ in selected(first.changes)]
    if not any(button and verdict.id in button.answers and verdict.id not in button.unadvised for button in buttons):
        return None
    verdicts = [experiment.verdict for experiment in report.experiments if experiment.changes == first.changes]
    return None if verdicts and verdicts[-1] in _NO_GAIN else first


def _with_line_buttons(candidates: list[_Candidate], report: Report, start: Start) -> list[_Candidate]:
    """Add a button for each finding that has none to press, up to and including any slowdown."""
    record = report.record
    if refusal(record, start, {}):  # the other buttons say why
        return candidates
    line_buttons = LineButtons(report, start)
    answerable = len(list(_answerable(report)))
    for rank, finding in enumerate(report.findings[: answerable + 1]):
        own = [one for one in candidates if one.finding is not None and finding.id in one.button.answers]
        is_answered = any(_can_press(one, record, start) for one in own)
        if is_answered and finding.id != FindingKind.PYTHON_LOOP:  # a larger batch only dilutes such a loop
            continue
        if finding.id in LOADING_KINDS and (no_loading := _find_no_loading(candidates, record, start)):
            if rank == 0:
                candidates = [one._replace(finding=rank) if one is no_loading else one for one in candidates]
            continue
        made = line_buttons.for_finding(finding)
        if made and not (made.button.useless and own):  # one disabled button is enough for a finding
            line = _Candidate(made.change, made.button, None, rank, finding.id == FindingKind.MEMORY_GROWTH)
            candidates = _with_line_button(candidates, line, is_answered=is_answered)
    return candidates


def _find_no_loading(candidates: list[_Candidate], record: Record, start: Start) -> _Candidate | None:
    """Return the button No loading, which is the ceiling of any finding on loading, if it can be pressed."""
    no_loading = (one for one in candidates if one.change.key == CachedBatch.key)
    return next((one for one in no_loading if _can_press(one, record, start)), None)


def _with_line_button(candidates: list[_Candidate], line: _Candidate, *, is_answered: bool) -> list[_Candidate]:
    """Add a line's button. It is sure of a place up front only if it is the verdict's one button to press."""
    is_verdicts = line.finding == 0
    if line.button.useless and not is_verdicts:
        return [*candidates, line._replace(finding=None)]
    if line.button.useless or is_answered or not is_verdicts:
        return [*candidates, _needing_room(line)]
    return [*map(_needing_room, candidates), line]  # it takes the place of the others, so that the row does not grow


def _needing_room(candidate: _Candidate) -> _Candidate:
    return candidate._replace(button=replace(candidate.button, needs_room=True))


def _can_press(candidate: _Candidate, record: Record, start: Start) -> bool:
    return not candidate.button.useless and not refusal(record, start, {candidate.change.key: candidate.button.value})


def _within_room(candidates: list[_Candidate]) -> list[_Candidate]:
    """Fold away those that need room up front and find none. The likeliest gains get it."""
    kept = [candidate for candidate in candidates if not candidate.button.needs_room]
    for candidate in sorted((one for one in candidates if one.button.needs_room), key=_place):
        has_room = sum(one.finding is not None for one in kept) < ROOM_UP_FRONT
        kept.append(candidate if has_room else candidate._replace(finding=None))
    return kept


def _candidate(change: Change, button: Button, report: Report) -> _Candidate:
    expected = None if button.useless else prediction(report.record, {change.key: button.value})
    answered = [rank for rank, finding in enumerate(_answerable(report)) if finding.id in button.answers]
    # A disabled button stays up front, where it says why the usual fix does not apply.
    is_primary = answered and (button.useless or button.is_the_fix or is_worthwhile(expected))
    return _Candidate(change, button, expected, answered[0] if is_primary else None)


def _answerable(report: Report) -> Iterator[Finding]:
    """Return the findings that rank above any slowdown. In one, the first steps' gain says little about the later."""
    return takewhile(lambda finding: finding.id != FindingKind.SLOWDOWN, report.findings)


def _place(candidate: _Candidate) -> tuple[float, float, int]:
    """Return the key by which the buttons are sorted."""
    if candidate.finding is None:
        return math.inf, 0.0, candidate.button.position
    return candidate.finding, -(candidate.gain or 0.0), candidate.button.position


def _offer(candidate: _Candidate, record: Record, start: Start | None) -> Offer:
    change = candidate.change
    button = candidate.button
    primary = candidate.finding is not None
    if button.value is None:  # it only says why a finding has no button
        return Offer(button.name, {}, refusal=button.useless, primary=primary)
    changes = {change.key: button.value}
    notes = [button.caution or caution(record, changes), _wait_note(record)]
    if reason := refusal(record, start, changes) or button.useless:
        return Offer(button.name, changes, caution=_joined(notes), refusal=reason, primary=primary)
    assert start
    growth = step_growth(record, changes)
    seconds = time_limit.for_changes(record, start, changes)
    if candidate.measures_growth:
        seconds = growth_limit_s(record, start)
    if seconds > time_limit.for_what_if(record, start, 1.0):
        notes.append(f"Takes up to {duration(seconds)}.")
    return Offer(
        button.name,
        {**changes, MEASURE: MEMORY} if candidate.measures_growth else changes,
        detail=button.detail or change.detail(button.value, record),
        predicted=candidate.gain,
        caution=_joined([*notes, *sandbox_cautions(record, start, growth)]),
        primary=primary,
        seconds=seconds,
    )


def growth_limit_s(record: Record, start: Start) -> float:
    """The time limit of a what-if that measures the growth of memory."""
    leak = find_leak(record)
    return time_limit.for_reruns(record, start, GROWTH_RERUNS, steps_to_show(leak, record) if leak else 0)


def sandbox_cautions(record: Record, start: Start, growth: float = 1.0) -> list[str]:
    """What any button that reruns the cell must say."""
    cautions = []
    if plan.must_park(record, start, growth) and not parking.obstacle():
        cautions.append("Your tensors wait on the host meanwhile.")
    if plan.kernel_reason(record, start):
        cautions.append("Less protected: it runs inside the kernel.")
    return cautions


def _joined(notes: list[str | None]) -> str | None:
    return " ".join(note for note in notes if note) or None


def _wait_note(record: Record) -> str | None:
    wait_s = preamble_s(record)
    if wait_s <= NOTICEABLE_S:
        return None
    return f"Each rerun first repeats the {duration(wait_s)} before the first step."
