"""From one timed step's marks to its time by phase, as the GPU saw it."""

from __future__ import annotations

from typing import NamedTuple

from nbgpudiag.measure.timing import phase_tracker
from nbgpudiag.measure.timing.phase_tracker import Invocation, Mark
from nbgpudiag.record.model import COMPUTE_PHASES

# Launching a loss or clipping gradients takes well under this. Host work that is longer, with nothing
# queued on the GPU after it, is the user's own.
LONG_GAP_S = 0.001
BACKLOG_S = 0.0001  # an event on an idle card lags by some tens of microseconds
_GAPS = (phase_tracker.AFTER_FORWARD, phase_tracker.AFTER_BACKWARD, phase_tracker.OTHER)
_ASIDES = (*_GAPS, phase_tracker.SYNC, phase_tracker.TRANSFER, phase_tracker.ZERO_GRAD)


class Segment(NamedTuple):
    state: str
    phase: str
    seconds: float
    busy_s: float  # the GPU had work queued
    host_s: float
    blocked_s: float  # of `host_s`, the GPU was still at earlier work
    call: Invocation | None


def segments(marks: list[Mark], times: list[float], on_gpu: bool) -> list[Segment]:
    """`times` says when the GPU reached each mark. The result runs backwards, as what follows a gap explains it."""
    found, following = [], phase_tracker.OTHER
    for index in range(len(marks) - 2, -1, -1):
        mark, end = marks[index], marks[index + 1]
        state, host_s, cpu_s = mark.state, end.host - mark.host, end.cpu - mark.cpu
        seconds, lag = times[index + 1] - times[index], times[index + 1] - end.host
        busy_s = min(seconds, lag)
        phase = phase_tracker.USUAL_PHASE.get(state, state)
        if state in _GAPS:
            works = busy_s > max(BACKLOG_S, seconds / 2) if on_gpu else cpu_s > host_s / 2
            if works or min(host_s, seconds) < LONG_GAP_S:
                phase = _explain(state, following)
        elif state not in _ASIDES:
            following = phase
        if phase == phase_tracker.TRANSFER:
            busy_s = 0.0
        elif phase in COMPUTE_PHASES and lag > max(BACKLOG_S, host_s / 10):
            # The GPU fell behind, so it was also at work while the host launched. Backward launches on other threads.
            busy_s = min(seconds, lag + (host_s if phase == phase_tracker.BACKWARD else cpu_s))
        found.append(Segment(state, phase, seconds, busy_s, host_s, min(host_s, times[index] - mark.host), mark.call))
    return found


def _explain(gap: str, following: str) -> str:
    if following == phase_tracker.BACKWARD or (gap, following) == (phase_tracker.AFTER_FORWARD, phase_tracker.FORWARD):
        return phase_tracker.FORWARD  # the loss, or operations between modules
    return (
        phase_tracker.OPTIMIZER
        if (gap, following) == (phase_tracker.AFTER_BACKWARD, phase_tracker.OPTIMIZER)
        else phase_tracker.OTHER
    )
