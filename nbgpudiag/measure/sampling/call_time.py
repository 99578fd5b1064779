"""Moving a line's sampled time to the `transfer` or `sync` phase, as far as its copies and waits account for it.

Between bursts no probe runs, so a stack sample cannot tell a copy or a synchronizing call from the rest of its line.
The timed steps measure those calls, and so say how much of the line's time is theirs.
"""

from __future__ import annotations

from dataclasses import replace

from nbgpudiag.measure.timing.phase_tracker import BACKWARD, FORWARD, OTHER
from nbgpudiag.record.model import Call, LineSample
from nbgpudiag.record.vocabulary import Operands

# Where a call accounts for more than this share of its line, the rest is within the noise of sampling.
WHOLE_LINE_SHARE = 0.7

_LOOP_STAGES = ("training", "evaluation")


def attribute_to_calls(entries: list[LineSample], calls: tuple[Call, ...]) -> list[LineSample]:
    """The entries, with each call's time moved to the call's phase. Entries left with no time are dropped."""
    for call in calls:
        entries = _attribute_to_call(entries, call)
    return [entry for entry in entries if entry.seconds]


def _attribute_to_call(entries: list[LineSample], call: Call) -> list[LineSample]:
    on_line = [entry for entry in entries if _is_on_line(entry, call)]
    attributed_s = sum(entry.seconds for entry in on_line if entry.phase == call.phase)
    movable_s = sum(entry.seconds for entry in on_line if _may_hide_call(entry))
    missing_s = call.host_s - attributed_s
    if missing_s <= 0 or not movable_s:
        return entries

    is_whole_line = missing_s > WHOLE_LINE_SHARE * movable_s
    share = 1.0 if is_whole_line else missing_s / movable_s
    kept = []
    moved = []
    for entry in entries:
        if _is_on_line(entry, call) and _may_hide_call(entry):
            kept.append(_scaled(entry, 1 - share))
            moved.append(replace(_scaled(entry, share), phase=call.phase))
        else:
            kept.append(entry)
    return kept + moved


def _is_on_line(entry: LineSample, call: Call) -> bool:
    stages = (call.stage,) if call.stage else _LOOP_STAGES
    return entry.location == call.location and entry.stage in stages


def _may_hide_call(entry: LineSample) -> bool:
    """Whether this is the line's own time, in a phase that an unobserved call would have been counted in."""
    is_own_time = not entry.activity or (entry.callee or "").startswith("torch.cuda.")
    return entry.phase in (OTHER, FORWARD, BACKWARD) and is_own_time and entry.operands != Operands.HOST


def _scaled(entry: LineSample, share: float) -> LineSample:
    cpu_s = None if entry.cpu_s is None else entry.cpu_s * share
    return replace(entry, seconds=entry.seconds * share, cpu_s=cpu_s)
