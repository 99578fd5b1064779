"""The training thread's time by the user's line, for a trace that was taken `with_stack`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nbgpudiag.record.model import PHASES, LineSample, Location, Stage
from nbgpudiag.record.vocabulary import Activity
from nbgpudiag.traces.event_index import walk_nested
from nbgpudiag.traces.events import HostEvent
from nbgpudiag.traces.frame_names import loading_activity, user_location
from nbgpudiag.traces.step_times import find_stages
from nbgpudiag.traces.traced_loop import TracedLoop

_MAX_SAMPLES = 500  # keeps a record small; those with most time are kept


class _LineInterval(NamedTuple):
    """A time that the training thread spent in one activity, below one line of the user's."""

    start_s: float
    end_s: float
    location: Location | None
    activity: Activity


class _SampleKey(NamedTuple):
    location: Location | None
    stage: Stage
    phase: str
    activity: Activity


@dataclass
class _SampleSums:
    seconds: float = 0.0
    weighted_time: float = 0.0  # the sum of each interval's length times its time since the window's start


def line_samples(loop: TracedLoop) -> tuple[LineSample, ...]:
    """Return the window's time by line, stage, phase and activity, most first. Empty if the trace has no stacks."""
    samples = [
        LineSample(
            location=key.location,
            stage=key.stage,
            phase=key.phase,
            activity=key.activity,
            seconds=sums.seconds,
            mean_time_s=sums.weighted_time / sums.seconds,
            loading=key.phase == "data",
        )
        for key, sums in _add_up(loop, _intervals_in_window(loop)).items()
    ]
    samples.sort(key=lambda sample: -sample.seconds)
    return tuple(samples[:_MAX_SAMPLES])


def _add_up(loop: TracedLoop, intervals: list[_LineInterval]) -> dict[_SampleKey, _SampleSums]:
    """Add up the intervals. Each counts towards the stage and phase at its middle."""
    stages = find_stages(loop)
    middles_s = [(interval.start_s + interval.end_s) / 2 for interval in intervals]
    step_indices = loop.steps.index_at(middles_s)
    phase_indices = loop.phases.index_at(middles_s)

    sums_by_key: defaultdict[_SampleKey, _SampleSums] = defaultdict(_SampleSums)
    for interval, middle_s, step_index, phase_index in zip(intervals, middles_s, step_indices, phase_indices):
        phase = PHASES[phase_index]
        activity = interval.activity if phase == "data" else Activity.OWN_WORK
        seconds = interval.end_s - interval.start_s
        sums = sums_by_key[_SampleKey(interval.location, stages[step_index], phase, activity)]
        sums.seconds += seconds
        sums.weighted_time += seconds * (middle_s - loop.start_s)
    return sums_by_key


def _intervals_in_window(loop: TracedLoop) -> list[_LineInterval]:
    intervals = _from_python_calls(loop) if loop.trace.python_calls else _from_operator_stacks(loop)
    clipped = []
    for interval in intervals:
        start_s = max(interval.start_s, loop.start_s)
        end_s = min(interval.end_s, loop.end_s)
        if end_s > start_s:
            clipped.append(_LineInterval(start_s, end_s, interval.location, interval.activity))
    return clipped


class _OpenCall(NamedTuple):
    """A Python call that has begun, and what its own time counts towards."""

    end_s: float
    location: Location | None
    activity: Activity
    is_users: bool


_NO_CALL = _OpenCall(end_s=0.0, location=None, activity=Activity.OWN_WORK, is_users=False)


class _CallStack:
    """Replays one thread's Python calls, and gives each moment to the innermost of them."""

    def __init__(self, start_s: float) -> None:
        self._now_s = start_s
        self._calls: list[_OpenCall] = []

    def push(self, event: HostEvent) -> _LineInterval:
        """Begin a call, and return its caller's time until then."""
        caller = self._calls[-1] if self._calls else _NO_CALL
        self._calls.append(_open_call(event, caller))
        return self._advance(caller, event.start_s)

    def unwind(self, depth: int) -> Iterator[_LineInterval]:
        """End calls until `depth` are left, and yield the remaining time of each."""
        while len(self._calls) > depth:
            call = self._calls.pop()
            yield self._advance(call, call.end_s)

    def _advance(self, call: _OpenCall, until_s: float) -> _LineInterval:
        interval = _LineInterval(self._now_s, until_s, call.location, call.activity)
        self._now_s = max(self._now_s, until_s)
        return interval


def _from_python_calls(loop: TracedLoop) -> Iterator[_LineInterval]:
    """Yield the intervals of a trace in which each Python call is an event."""
    thread = loop.index.training_thread
    stack = _CallStack(loop.start_s)
    for call, callers in walk_nested(call for call in loop.trace.python_calls if call.thread == thread):
        yield from stack.unwind(len(callers))
        yield stack.push(call)
    yield from stack.unwind(0)


def _open_call(event: HostEvent, caller: _OpenCall) -> _OpenCall:
    """Return what a call's time counts towards.

    A function of the user's counts towards its `def` line. A library's counts towards the user's line that called
    it, or towards the caller's `def` line if the trace lacks that line.
    """
    definition = user_location(event.name)
    if definition:
        return _OpenCall(event.end_s, definition, Activity.OWN_WORK, is_users=True)
    location = caller.location
    if caller.is_users and event.stack:
        location = user_location(event.stack) or caller.location
    activity = caller.activity or loading_activity(event.name)
    return _OpenCall(event.end_s, location, activity, is_users=False)


def _from_operator_stacks(loop: TracedLoop) -> Iterator[_LineInterval]:
    """Yield the intervals of an older trace, which gives each operator's stack and no Python calls."""
    previous = None
    for operator in loop.index.outermost_operators:
        if operator.thread != loop.index.training_thread or not operator.stack:
            continue
        frames = operator.stack.split(";")
        location = _innermost_user_location(frames)
        # The pause before an operator is taken to be its line's own work, unless the phase changes.
        if previous and _share_a_phase(loop, previous, operator):
            yield _LineInterval(previous.end_s, operator.start_s, location, Activity.OWN_WORK)
        yield _LineInterval(operator.start_s, operator.end_s, location, _outermost_activity(frames))
        previous = operator


def _share_a_phase(loop: TracedLoop, first: HostEvent, second: HostEvent) -> bool:
    """Return whether two operators and the pause between them have one phase at their middles."""
    middles_s = [
        (first.start_s + first.end_s) / 2,
        (first.end_s + second.start_s) / 2,
        (second.start_s + second.end_s) / 2,
    ]
    return len(set(loop.phases.index_at(middles_s))) == 1


def _innermost_user_location(frames: list[str]) -> Location | None:
    for frame in frames:
        if location := user_location(frame):
            return location
    return None


def _outermost_activity(frames: list[str]) -> Activity:
    for frame in reversed(frames):
        if activity := loading_activity(frame):
            return activity
    return Activity.OWN_WORK
