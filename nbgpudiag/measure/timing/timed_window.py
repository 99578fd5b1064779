"""A window whose rows have their times by the GPU's clock, and the spans that are made of those rows."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from nbgpudiag.measure.timing.phase_tracker import USUAL_PHASE
from nbgpudiag.measure.timing.segments import Segment
from nbgpudiag.measure.timing.window import NOT_STEPS, StepWindow
from nbgpudiag.record.model import Span, Stage
from nbgpudiag.record.totals import add_up

# Early in a run, one window may hold most of a model's steps. It is split, so that a trend within it can be seen.
MAX_PARTS = 4  # each costs about as much as a timed step
MIN_PART_STEPS = 8  # with fewer, one slow step would decide a part's pace
MAX_CLOCK_GAP_SHARE = 0.05  # if the host's and the GPU's totals differ by more, the host's times do not show the pace


class TimedStep(NamedTuple):
    segments: list[Segment]
    pause_s: float  # a longer segment is a rare pause, and stands for no other step


class StageRows(NamedTuple):
    steps: list[int]
    actions: list[int]  # that came before those steps


@dataclass(frozen=True)
class TimedWindow:
    """A window that the GPU has finished."""

    window: StepWindow
    start_s: float
    seconds: list[float]  # of each row
    timed: dict[int, TimedStep]  # by row

    def group_rows(self) -> tuple[dict[Stage, StageRows], list[int]]:
        """The rows of each stage, earliest stage first, and the rows of acting that no step follows."""
        groups: dict[Stage, StageRows] = defaultdict(lambda: StageRows([], []))
        actions: list[int] = []
        for row, stage in enumerate(self.window.stages):
            if stage == "acting":
                actions.append(row)
                continue
            groups[stage].steps.append(row)
            if actions:
                groups[stage].actions.extend(actions)
                actions = []
        return groups, actions

    def timed_among(self, rows: list[int]) -> list[TimedStep]:
        return [self.timed[row] for row in sorted(self.timed.keys() & rows)]

    def seconds_by_phase(self, row: int) -> dict[str, float] | None:
        """None unless the row was timed."""
        if row not in self.timed:
            return None
        phase_s: dict[str, float] = defaultdict(float)
        for segment in self.timed[row].segments:
            phase_s[segment.phase] += segment.seconds
        return phase_s

    def span(self, stage: Stage, rows: list[int], sampled: dict[str, float], busy: dict[str, float]) -> Span:
        """Add up rows of one kind. `sampled` and `busy` are the estimates for them."""
        window = self.window
        step_rows = [] if window.stages[rows[0]] in NOT_STEPS else rows
        gpu_bytes, host_bytes = window.memory
        span = Span(
            stage=stage,
            start_s=self.start_s + sum(self.seconds[: rows[0]]),
            seconds=sum(self.seconds[row] for row in rows),
            steps=len(step_rows),
            samples=sum(count for row in step_rows if (count := window.samples[row]) > 0),
            sampled=sampled,
            stalls=self._stalls(rows),
            busy=busy,
            gpu_bytes=gpu_bytes,
            host_bytes=host_bytes,
            model=window.turn,
        )
        if not window.core_time or not span.seconds:
            return span
        share = span.seconds / sum(self.seconds)
        cpu_s, queued_s = window.core_time
        return replace(span, cpu_s=share * cpu_s, queued_s=share * queued_s)

    def split(self, whole: Span, min_part_s: float) -> list[Span]:
        """Split the span of all rows into consecutive parts, each with its own pace and a share of the estimates."""
        count = min(MAX_PARTS, whole.steps // MIN_PART_STEPS, int(whole.seconds / min_part_s))
        clock_gap_s = abs(sum(self.window.host_s) - whole.seconds)
        if count < 2 or clock_gap_s > MAX_CLOCK_GAP_SHARE * whole.seconds:
            return [whole]
        parts = []
        for start, end in pairwise(part * whole.steps // count for part in range(count + 1)):
            share = (end - start) / whole.steps
            rows = list(range(start, end))
            part = self.span(whole.stage, rows, _scale(whole.sampled, share), _scale(whole.busy, share))
            if end < whole.steps:  # memory was read at the window's end
                part = replace(part, gpu_bytes=None, host_bytes=None)
            parts.append(part)
        return parts

    def _stalls(self, rows: list[int]) -> dict[str, float]:
        """The seconds by phase of the pauses in these rows, timed or not."""
        stalls: dict[str, float] = defaultdict(float)
        for row in sorted(self.window.pauses.keys() & rows):
            for pause in self.window.pauses[row]:
                phase = USUAL_PHASE.get(pause.state, pause.state)
                stalls[phase] += pause.seconds
        for step in self.timed_among(rows):
            for segment in step.segments:
                if segment.host_s > step.pause_s:
                    stalls[segment.phase] += segment.seconds
        return dict(stalls)


def merge_spans(first: Span, second: Span) -> Span:
    """Add up two spans of one stage, the earlier one first."""
    return Span(
        stage=first.stage,
        start_s=first.start_s,
        seconds=first.seconds + second.seconds,
        steps=first.steps + second.steps,
        samples=first.samples + second.samples,
        sampled=add_up((first.sampled, second.sampled)),
        stalls=add_up((first.stalls, second.stalls)),
        busy=add_up((first.busy, second.busy)),
        gpu_bytes=second.gpu_bytes or first.gpu_bytes,
        host_bytes=second.host_bytes or first.host_bytes,
        cpu_s=_add_known(first.cpu_s, second.cpu_s),
        queued_s=_add_known(first.queued_s, second.queued_s),
        model=first.model if first.model == second.model else None,
    )


def add_acting(span: Span, acting: Span) -> Span:
    """Add to a span the acting that came before its steps."""
    merged = merge_spans(acting, span)
    return replace(merged, stage=span.stage, start_s=min(span.start_s, acting.start_s), model=span.model)


def _add_known(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first + second


def _scale(seconds_by_phase: dict[str, float], factor: float) -> dict[str, float]:
    return {phase: factor * seconds for phase, seconds in seconds_by_phase.items()}
