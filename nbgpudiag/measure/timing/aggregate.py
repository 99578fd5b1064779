"""The accounts: every step's row, and spans of steps with their time by phase."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from nbgpudiag.measure.timing import phase_tracker
from nbgpudiag.measure.timing.cuda_events import Events
from nbgpudiag.measure.timing.phase_tracker import Mark, Pause
from nbgpudiag.measure.timing.segments import Segment, segments
from nbgpudiag.measure.timing.series import BoundedSeries
from nbgpudiag.record.model import PHASES, Call, Span, Stage, Steps
from nbgpudiag.record.totals import add_up
from nbgpudiag.runtime import user_code

SPAN_SLOTS = 128  # about as many as a chart can show


class Timing(NamedTuple):
    marks: list[Mark]
    events: Events | None
    pause_s: float  # a longer segment is a rare pause, and stands for no other step


@dataclass
class StepWindow:
    """Steps that were not timed, then a burst that was. It waits here until the GPU has caught up with it."""

    rows: list[tuple[Stage, bool, int, float]] = field(default_factory=list)  # stage, training, samples, host seconds
    pauses: dict[int, list[Pause]] = field(default_factory=dict)  # of steps that were not timed, by row
    timings: dict[int, Timing] = field(default_factory=dict)
    ends_at: float | None = None  # when the GPU finished it, where that is known without an event
    memory: tuple[int | None, int | None] = (None, None)

    def ready(self) -> bool:
        for marks, events, _ in reversed(self.timings.values()):
            if events and (stamp := next((mark.stamp for mark in reversed(marks) if mark.stamp), None)):
                return events.done(stamp)
        return True


def _merge(first: Span, second: Span) -> Span:
    return Span(
        first.stage,
        first.start_s,
        first.seconds + second.seconds,
        first.steps + second.steps,
        first.samples + second.samples,
        add_up((first.sampled, second.sampled)),
        add_up((first.stalls, second.stalls)),
        add_up((first.busy, second.busy)),
        second.gpu_bytes or first.gpu_bytes,
        second.host_bytes or first.host_bytes,
    )


class Aggregator:
    def __init__(self, origin: float) -> None:
        self.origin = self.until = origin  # `until`: how far the accounts reach, by the GPU's clock
        self.steps = Steps(phases={phase: array("f") for phase in PHASES})
        self.spans: BoundedSeries[Span] = BoundedSeries(_merge, SPAN_SLOTS, 0.1)
        self._calls: dict[tuple[user_code.Line | None, str, str], list[float]] = {}
        self._gaps: Counter[tuple[str, str]] = Counter()
        self._latest: dict[Stage, list[tuple[list[Segment], float]]] = {}

    def book(self, stretch: StepWindow, mark_cost_s: float) -> None:
        start = self.until
        seconds, timed = self._place(stretch)
        by_stage: dict[Stage, list[int]] = defaultdict(list)
        for index, (stage, _, _, _) in enumerate(stretch.rows):
            by_stage[stage].append(index)
        self._add_rows(stretch, seconds, timed, len(by_stage.get("outside", ())))
        for stage, rows in by_stage.items():
            stalls: dict[str, float] = defaultdict(float)
            for pause in (pause for row, pauses in stretch.pauses.items() if row in rows for pause in pauses):
                stalls[phase_tracker.USUAL_PHASE.get(pause.state, pause.state)] += pause.seconds
            own = [(timed[row], timing.pause_s) for row, timing in stretch.timings.items() if row in rows]
            for part in (part for parts, limit in own for part in parts if part.host_s > limit):
                stalls[part.phase] += part.seconds
            if stage in ("training", "evaluation"):
                own = self._latest[stage] = own or self._latest.get(stage, [])
            sampled, busy = self._scale_up(stage, own, len(rows), mark_cost_s)
            counts = (
                (0, 0) if stage == "outside" else (len(rows), sum(n for row in rows if (n := stretch.rows[row][2]) > 0))
            )
            start_s = start - self.origin + sum(seconds[: rows[0]])
            total_s = sum(seconds[row] for row in rows)
            span = Span(stage, start_s, total_s, *counts, sampled, dict(stalls), busy, *stretch.memory)
            self.spans.add(start_s, stage, span)

    def _place(self, stretch: StepWindow) -> tuple[list[float], dict[int, list[Segment]]]:
        """Each row's seconds by the GPU's clock. The host may run far ahead, so untimed rows are fitted in between."""
        seconds, timed, first = [row[3] for row in stretch.rows], {}, 0

        def fit(end: int, ends_at: float) -> None:
            if host_s := sum(seconds[first:end]):
                scale = max(0.0, ends_at - self.until) / host_s
                seconds[first:end] = [value * scale for value in seconds[first:end]]
                self.until = max(self.until, ends_at)

        for index, (marks, events, _) in stretch.timings.items():
            times, reached = [], self.until
            for mark in marks:
                reached = max(reached, events.read(mark.stamp, mark.host) if events and mark.stamp else mark.host)
                times.append(reached)
            fit(index, times[0])
            seconds[index], timed[index] = reached - self.until, segments(marks, times, events is not None)
            self.until, first = reached, index + 1
        fit(len(seconds), stretch.ends_at or self.until + sum(seconds[first:]))
        return seconds, timed

    def _add_rows(self, stretch: StepWindow, seconds: list[float], timed: dict[int, list[Segment]], skip: int) -> None:
        """The first `skip` rows are time outside the loop."""
        steps = self.steps
        for index, parts in timed.items():
            if index >= skip:
                phases = dict.fromkeys(PHASES, 0.0)
                for part in parts:
                    phases[part.phase] += part.seconds
                steps.timed.append(len(steps.seconds) + index - skip)
                for phase, value in phases.items():
                    steps.phases[phase].append(value)
        steps.training.extend([row[1] for row in stretch.rows[skip:]])
        steps.samples.extend([row[2] for row in stretch.rows[skip:]])
        steps.seconds.extend(seconds[skip:])

    def _scale_up(
        self, stage: Stage, timed: list[tuple[list[Segment], float]], steps: int, mark_cost_s: float
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Let the timed steps stand for all `steps`, less what marking added to them."""
        sampled: dict[str, float] = defaultdict(float)
        busy: dict[str, float] = defaultdict(float)
        for parts, pause_s in timed:
            weight = steps / len(timed)
            for state, phase, seconds, busy_s, host_s, blocked_s, call in parts:
                if host_s > pause_s:
                    continue
                sampled[phase] += weight * max(busy_s, seconds - mark_cost_s)
                busy[phase] += weight * busy_s
                if state in (phase_tracker.AFTER_FORWARD, phase_tracker.AFTER_BACKWARD) and stage == "training":
                    self._gaps[state, phase] += round(1e6 * weight * host_s)
                if call and stage in ("training", "evaluation"):
                    totals = self._calls.setdefault((call.line, phase, call.name), [0.0] * 5)
                    for column, value in enumerate((1, host_s, blocked_s, call.bytes, call.bytes * call.pageable)):
                        totals[column] += weight * value
        return dict(sampled), dict(busy)

    def calls(self) -> tuple[Call, ...]:
        calls = self._calls.copy().items()
        return tuple(Call(user_code.location(line), phase, name, *totals) for (line, phase, name), totals in calls)

    def phase_of_state(self) -> dict[str, str]:
        """What each of the clock's finer states mostly turned out to be."""
        return phase_tracker.USUAL_PHASE | dict(key for key, _ in reversed(Counter(dict(self._gaps)).most_common()))
