"""Adding windows of steps up into the record's tables: a row for each step, spans by phase, and calls by line."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from nbgpudiag.measure.timing.phase_tracker import AFTER_BACKWARD, AFTER_FORWARD, USUAL_PHASE, Invocation
from nbgpudiag.measure.timing.segments import BACKLOG_S, Segment, split_into_segments
from nbgpudiag.measure.timing.series import BoundedSeries
from nbgpudiag.measure.timing.step_table import StepTable
from nbgpudiag.measure.timing.timed_window import TimedStep, TimedWindow, add_acting, merge_spans
from nbgpudiag.measure.timing.turn_totals import TurnTotals
from nbgpudiag.measure.timing.window import STEADY_STAGES, Anchor, RowStage, StepWindow, Timing
from nbgpudiag.record.model import Call, Span, Stage, Steps
from nbgpudiag.runtime import user_code

SPAN_SLOTS = 128  # about as many as a chart can show
FIRST_SLOT_S = 0.1  # so that a run of a second or two already has a shape


class _CallKey(NamedTuple):
    line: user_code.Line | None
    phase: str
    name: str
    stage: Stage
    non_blocking: bool | None


@dataclass
class _CallTotals:
    count: float = 0.0
    host_s: float = 0.0
    blocked_s: float = 0.0
    bytes: float = 0.0
    pageable_bytes: float = 0.0


class Aggregator:
    """Takes windows in order, once the GPU has finished them. The training thread adds; any thread may read."""

    def __init__(self, origin: float) -> None:
        self.origin = origin
        self._table = StepTable()
        self.turns: dict[int, TurnTotals] = {}
        self._until = origin  # where the last window ended, by the GPU's clock
        self._spans = BoundedSeries(merge_spans, SPAN_SLOTS, FIRST_SLOT_S)
        self._calls: dict[_CallKey, _CallTotals] = {}
        self._gap_s: dict[tuple[str, str], float] = {}  # by a gap's state, and the phase that it turned out to be
        self._latest_timed: dict[RowStage, list[TimedStep]] = {}
        self._acting: Span | None = None  # that no step has followed yet
        self._first_round_calls: dict[_CallKey, _CallTotals] | None = None  # known only during the second rollout

    @property
    def steps(self) -> Steps:
        return self._table.steps

    def add(self, window: StepWindow, mark_cost_s: float) -> None:
        """`mark_cost_s` is the time that making one mark adds to a timed step."""
        if window.follows_rollout:
            self._recount_as_warm_up()
        if window.begins_second_rollout:
            self._first_round_calls = {key: replace(totals) for key, totals in self._calls.items()}
        start_s = self._until - self.origin
        seconds, timed = self._time_rows(window)
        timed_window = TimedWindow(window, start_s, seconds, timed)
        self._table.add(timed_window)
        totals = self.turns.setdefault(window.turn, TurnTotals(start_s))
        totals.steps += sum(window.training)

        groups, last_actions = timed_window.group_rows()
        for stage, (rows, actions) in groups.items():
            if self._first_round_calls is not None and window.training[rows[0]]:
                self._recount_first_updates(self._first_round_calls, totals)
            span = self._span(timed_window, stage, rows, mark_cost_s)
            if actions:
                span = add_acting(span, self._span(timed_window, stage, actions, mark_cost_s))
            if self._acting:
                span = add_acting(span, self._acting)
            totals.add(span)
            is_plain_training = stage == "training" and len(rows) == window.rows and not self._acting
            self._acting = None
            kind = (stage, window.turn) if stage == "training" else stage  # a sweep has a bounded number of turns
            for part in timed_window.split(span, self._spans.slot_s) if is_plain_training else [span]:
                self._spans.add(part.start_s, kind, part)
        if last_actions:
            acting = self._span(timed_window, "training", last_actions, mark_cost_s)
            self._acting = merge_spans(self._acting, acting) if self._acting else acting

    def spans(self) -> tuple[Span, ...]:
        """The spans so far, earliest first."""
        return tuple(sorted(self._spans.items(), key=lambda span: span.start_s))

    def calls(self) -> tuple[Call, ...]:
        """The copies and synchronizing calls so far, scaled up from the timed steps."""
        return tuple(
            Call(
                user_code.location(key.line),
                key.phase,
                key.name,
                **vars(totals),
                stage=key.stage,
                non_blocking=key.non_blocking,
            )
            for key, totals in self._calls.copy().items()
        )

    def phase_of_state(self) -> dict[str, str]:
        """For each of the tracker's finer states, the phase that most of its time turned out to be."""
        phases = dict(USUAL_PHASE)
        gap_s = self._gap_s.copy()
        for state, phase in sorted(gap_s, key=gap_s.__getitem__):
            phases[state] = phase
        return phases

    def _time_rows(self, window: StepWindow) -> tuple[list[float], dict[int, TimedStep]]:
        """Each row's seconds by the GPU's clock, and the timed steps by row.

        The host may run far ahead of the GPU, so untimed rows are stretched to fill the time between events.
        """
        seconds: list[float] = []
        timed = {}
        for row in sorted({*window.timings, *window.anchors}):
            timing = window.timings.get(row)
            if timing is None:
                seconds += self._stretch(window.host_s[len(seconds) : row + 1], _gpu_end(window.anchors[row]))
                continue
            reached_at = self._gpu_times(timing)
            seconds += self._stretch(window.host_s[len(seconds) : row], ends_at=reached_at[0])
            seconds.append(reached_at[-1] - self._until)
            self._until = reached_at[-1]
            segments = split_into_segments(timing.marks, reached_at, on_gpu=timing.events is not None)
            timed[row] = TimedStep(segments, timing.pause_s)
        remaining = window.host_s[len(seconds) :]
        seconds += self._stretch(remaining, ends_at=window.ends_at or self._until + sum(remaining))
        return seconds, timed

    def _gpu_times(self, timing: Timing) -> list[float]:
        """When the GPU reached each mark. Without an event, that is as soon as it could have."""
        times = []
        latest = self._until
        for mark in timing.marks:
            reached_at = mark.host
            if timing.events and mark.stamp:
                reached_at = timing.events.read(mark.stamp, mark.host)
            latest = max(latest, reached_at)
            times.append(latest)
        return times

    def _stretch(self, host_s: list[float], ends_at: float) -> list[float]:
        """Scale the lengths of the next rows so that the last of them ends at `ends_at`."""
        total_s = sum(host_s)
        if not total_s:
            return host_s
        scale = max(0.0, ends_at - self._until) / total_s
        self._until = max(self._until, ends_at)
        return [seconds * scale for seconds in host_s]

    def _span(self, timed_window: TimedWindow, stage: Stage, rows: list[int], mark_cost_s: float) -> Span:
        """The sum of some rows, which are all steps of `stage` or all acting before such steps."""
        row_stage = timed_window.window.stages[rows[0]]
        sampled, busy = self._scale_up(row_stage, timed_window.timed_among(rows), len(rows), mark_cost_s)
        return timed_window.span(stage, rows, sampled, busy)

    def _recount_as_warm_up(self) -> None:
        """All steps so far were an agent's first rollout, which is part of its first update."""
        spans = self.spans()
        self._spans.clear()
        for span in spans:
            stage: Stage = "outside" if span.stage == "outside" else "warm-up"
            self._spans.add(span.start_s, stage, replace(span, stage=stage, steps=0, samples=0))
        self._calls = {}
        self._latest_timed.clear()
        self._table.recount_as_acting()

    def _recount_first_updates(self, calls: dict[_CallKey, _CallTotals], turn: TurnTotals) -> None:
        """The updates on the first rollout join it in the warm-up, so that the steady loop has whole rounds."""
        self._first_round_calls = None
        spans = self.spans()
        self._spans.clear()
        for span in spans:
            stage: Stage = "warm-up" if span.stage == "training" else span.stage
            self._spans.add(span.start_s, stage, replace(span, stage=stage))
        turn.forget_steady_steps()
        for key, earlier in calls.items():
            if key.stage == "training":
                later = {name: value - getattr(earlier, name) for name, value in vars(self._calls[key]).items()}
                self._calls[key] = _CallTotals(**later)
        self._calls = {key: totals for key, totals in self._calls.items() if totals.count}

    def _scale_up(
        self, stage: RowStage, timed: list[TimedStep], steps: int, mark_cost_s: float
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Let the timed steps stand for all `steps`. Returns the seconds by phase, and the GPU's busy part of each."""
        if stage in STEADY_STAGES:  # a stage with no timed step in this window borrows its latest ones
            timed = timed or self._latest_timed.get(stage, [])
            self._latest_timed[stage] = timed
        sampled: dict[str, float] = defaultdict(float)
        busy: dict[str, float] = defaultdict(float)
        for step in timed:
            weight = steps / len(timed)
            for segment in step.segments:
                if segment.host_s > step.pause_s:
                    continue
                unmarked_s = max(segment.busy_s, segment.seconds - mark_cost_s)
                sampled[segment.phase] += weight * unmarked_s
                busy[segment.phase] += weight * segment.busy_s
                if stage in ("training", "acting") and segment.state in (AFTER_FORWARD, AFTER_BACKWARD):
                    gap = segment.state, segment.phase
                    self._gap_s[gap] = self._gap_s.get(gap, 0.0) + weight * segment.host_s
                if segment.call and stage in STEADY_STAGES:
                    self._add_call(segment.call, segment, "training" if stage == "acting" else stage, weight)
        return dict(sampled), dict(busy)

    def _add_call(self, call: Invocation, segment: Segment, stage: Stage, weight: float) -> None:
        key = _CallKey(call.line, segment.phase, call.name, stage, call.non_blocking)
        if key not in self._calls:
            self._calls[key] = _CallTotals()
        totals = self._calls[key]
        totals.count += weight * segment.calls
        totals.host_s += weight * segment.host_s
        totals.blocked_s += weight * segment.blocked_s
        totals.bytes += weight * segment.calls * call.bytes
        if call.pageable:
            totals.pageable_bytes += weight * segment.calls * call.bytes


def _gpu_end(anchor: Anchor) -> float:
    reached_at = anchor.events.read(anchor.stamp, anchor.recorded_at)
    gpu_was_behind = reached_at - anchor.recorded_at > BACKLOG_S
    return reached_at if gpu_was_behind else anchor.host_end
