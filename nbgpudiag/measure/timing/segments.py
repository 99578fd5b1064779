"""Turning one timed step's marks into its time by phase, as the GPU saw it."""

from __future__ import annotations

from statistics import median
from typing import NamedTuple

from nbgpudiag.measure.timing.phase_tracker import (
    AFTER_BACKWARD,
    AFTER_FORWARD,
    BACKWARD,
    FORWARD,
    INFERRED,
    OPTIMIZER,
    OTHER,
    SYNC,
    TRANSFER,
    USUAL_PHASE,
    ZERO_GRAD,
    Invocation,
    Mark,
    RepeatedCalls,
)
from nbgpudiag.record.model import COMPUTE_PHASES

# Launching a loss or clipping gradients takes well under this. Host work that is longer, with nothing
# queued on the GPU after it, is the user's own.
LONG_GAP_S = 0.001
OPERAND_S = 0.00005  # is added for each call without marks, for the few operations that make its tensor
BACKLOG_S = 0.0001  # an event on an idle GPU lags by some tens of microseconds
BACKLOG_SHARE = 0.1  # of the host's time in a phase; the last kernel alone can explain a smaller lag

# A gap is time between observed calls. It takes its phase from what follows it.
_GAPS = (AFTER_FORWARD, AFTER_BACKWARD, OTHER)
# These can come anywhere in a step, so they say nothing about a gap before them.
_INCIDENTAL = (SYNC, TRANSFER, ZERO_GRAD)


class Segment(NamedTuple):
    """The time between two neighbouring marks."""

    state: str
    phase: str
    seconds: float  # by the GPU's clock
    busy_s: float  # of `seconds`, the GPU had work queued
    host_s: float
    blocked_s: float  # of `host_s`, the GPU was still at earlier work
    call: Invocation | None
    calls: int = 1  # how many like it the segment stands for


def split_into_segments(marks: list[Mark], reached_at: list[float], on_gpu: bool) -> list[Segment]:
    """The segments between `marks`, latest first. `reached_at` says when the GPU reached each mark.

    The marks are walked backwards because the phase of a gap depends on the phase that comes after it.
    """
    segments = []
    next_phase = OTHER
    between_modules = _between_modules(marks)
    for index in reversed(range(len(marks) - 1)):
        start = marks[index]
        end = marks[index + 1]
        host_s = end.host - start.host
        cpu_s = end.cpu - start.cpu
        seconds = reached_at[index + 1] - reached_at[index]
        lag_s = reached_at[index + 1] - end.host  # how far the GPU was behind the host at the end

        phase = USUAL_PHASE.get(start.state, start.state)
        long_gap_s = LONG_GAP_S + sum(repeats.seconds + repeats.count * OPERAND_S for repeats in start.repeats)
        if start.state in _GAPS:
            computes = _gpu_was_busy(seconds, lag_s) if on_gpu else cpu_s > host_s / 2
            is_users_work = next_phase == FORWARD and index not in between_modules and not (on_gpu and computes)
            if not is_users_work and (computes or min(host_s, seconds) < long_gap_s):
                phase = _phase_of_gap(start.state, next_phase)
        elif start.state not in _INCIDENTAL:
            next_phase = phase

        busy_s = _busy_s(phase, seconds, lag_s, host_s, cpu_s)
        blocked_s = min(host_s, reached_at[index] - start.host)
        segments.append(Segment(start.state, phase, seconds, busy_s, host_s, blocked_s, start.call))

    with_repeats = []
    for segment, start in zip(segments, reversed(marks[:-1])):
        for repeats in start.repeats:
            segment, calls = _split_off(repeats, segment, _blocked_share(repeats.call, segments))
            with_repeats.append(calls)
        with_repeats.append(segment)
    return with_repeats


def _split_off(repeats: RepeatedCalls, whole: Segment, blocked_share: float) -> tuple[Segment, Segment]:
    """The rest of a segment, and the calls within it. While they waited for the GPU, it worked for the rest."""
    host_s = min(repeats.seconds, whole.host_s)
    blocked_s = max(blocked_share * host_s, min(host_s, whole.blocked_s))
    seconds = min(host_s - blocked_s, whole.seconds - whole.busy_s)
    busy_s = whole.busy_s + max(0.0, blocked_s - whole.blocked_s)
    if whole.state == INFERRED and blocked_s > repeats.count * BACKLOG_S:  # each module call outlasted its launch
        busy_s = whole.seconds
    rest = whole._replace(
        seconds=whole.seconds - seconds,
        busy_s=min(whole.seconds - seconds, busy_s),
        host_s=whole.host_s - host_s,
        blocked_s=max(0.0, whole.blocked_s - blocked_s),
    )
    return rest, Segment(repeats.state, repeats.state, seconds, 0.0, host_s, blocked_s, repeats.call, repeats.count)


def _blocked_share(call: Invocation, segments: list[Segment]) -> float:
    """The share of its time for which such a call usually waits for earlier kernels, by those that left marks."""
    shares = [segment.blocked_s / segment.host_s for segment in segments if segment.call == call and segment.host_s]
    return median(shares) if shares else 0.0


def _between_modules(marks: list[Mark]) -> set[int]:
    """The indices of the marks between two of the step's forward passes, where no result is read back in between.

    Work that needs a result on the host, such as an environment's step after an agent has acted, is not the model's.
    """
    between: set[int] = set()
    previous_forward = None
    for index, mark in enumerate(marks):
        if USUAL_PHASE.get(mark.state, mark.state) == FORWARD:
            if previous_forward is not None:
                between.update(range(previous_forward + 1, index))
            previous_forward = index
        elif mark.state == SYNC or any(repeats.state == SYNC for repeats in mark.repeats):
            previous_forward = None
    return between


def _gpu_was_busy(seconds: float, lag_s: float) -> bool:
    return min(seconds, lag_s) > max(BACKLOG_S, seconds / 2)


def _phase_of_gap(gap: str, next_phase: str) -> str:
    if next_phase == BACKWARD:
        return FORWARD  # the loss
    if gap == AFTER_FORWARD and next_phase == FORWARD:
        return FORWARD  # operations between modules
    if gap == AFTER_BACKWARD and next_phase == OPTIMIZER:
        return OPTIMIZER  # clipping or unscaling gradients
    return OTHER


def _busy_s(phase: str, seconds: float, lag_s: float, host_s: float, cpu_s: float) -> float:
    if phase == TRANSFER:
        return 0.0
    fell_behind = lag_s > max(BACKLOG_S, BACKLOG_SHARE * host_s)
    if phase not in COMPUTE_PHASES or not fell_behind:
        return min(seconds, lag_s)
    # The GPU was also at work while the host launched. A backward pass launches on other threads than this one.
    launching_s = host_s if phase == BACKWARD else cpu_s
    return min(seconds, lag_s + launching_s)
