"""Adding up a record's spans into seconds by phase, step times and throughput."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from nbgpudiag.record.model import PHASES, Reading, Record, Span, Stage

ReadingField = Literal["utilization", "throttled", "clock_mhz", "temperature_c", "cpu_cores"]


def add_up(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Return the sum of several mappings, key by key."""
    total: dict[str, float] = {}
    for part in parts:
        for key, value in part.items():
            total[key] = total.get(key, 0.0) + value
    return total


@dataclass(frozen=True)
class Totals:
    """The sum of some spans."""

    seconds: float
    steps: int
    samples: int  # training or evaluation examples
    phases: dict[str, float]  # seconds by phase, which sum to `seconds`
    busy: dict[str, float]  # of those, the seconds in which the GPU had work queued

    @classmethod
    def of(cls, spans: Iterable[Span]) -> Totals:
        """Estimate the seconds by phase of `spans`, of which only some steps were timed by phase.

        Time that the timed steps do not explain goes to the stalls, up to their measured length. The rest is spread
        over the phases in the timed steps' proportions.
        """
        spans = list(spans)
        seconds = sum(span.seconds for span in spans)
        sampled = add_up(span.sampled for span in spans)
        stalls = add_up(span.stalls for span in spans)
        busy = add_up(span.busy for span in spans)

        sampled_s = sum(sampled.values())
        unexplained_s = max(0.0, seconds - sampled_s)
        stalled_s = min(sum(stalls.values()), unexplained_s)
        regular_s = seconds - stalled_s
        regular_scale = _ratio(regular_s, sampled_s)
        stall_scale = _ratio(stalled_s, sum(stalls.values()))

        phases = add_up([_scale_phases(sampled, regular_scale), _scale_phases(stalls, stall_scale)])
        if not sampled_s:
            phases["other"] += regular_s
        return cls(
            seconds=seconds,
            steps=sum(span.steps for span in spans),
            samples=sum(span.samples for span in spans),
            phases=phases,
            busy=_scale_phases(busy, regular_scale),
        )

    @classmethod
    def together(cls, parts: list[Totals]) -> Totals:
        """Add up totals that were estimated separately."""
        return cls(
            seconds=sum(part.seconds for part in parts),
            steps=sum(part.steps for part in parts),
            samples=sum(part.samples for part in parts),
            phases=add_up(part.phases for part in parts),
            busy=add_up(part.busy for part in parts),
        )

    @property
    def step_s(self) -> float | None:
        """The mean length of a step, or None with no steps."""
        if not self.steps:
            return None
        return self.seconds / self.steps

    @property
    def throughput(self) -> float | None:
        """Samples per second, or None if no samples were counted."""
        if not self.samples or not self.seconds:
            return None
        return self.samples / self.seconds

    def seconds_in(self, *phases: str) -> float:
        """Return the seconds spent in these phases."""
        return sum(self.phases[name] for name in phases)

    def share(self, *phases: str) -> float:
        """Return the share of the time spent in these phases."""
        if not self.seconds:
            return 0.0
        return self.seconds_in(*phases) / self.seconds

    def idle_s(self, *phases: str) -> float:
        """Return the seconds of these phases in which the GPU had no work queued."""
        return sum(max(0.0, self.phases[name] - self.busy[name]) for name in phases)


def stage_totals(record: Record, stage: Stage) -> Totals:
    """Return the totals of one stage of the run."""
    return Totals.of(span for span in record.spans if span.stage == stage)


def main_stage(record: Record) -> Stage:
    """Return the stage that describes the loop: steady training, or else evaluation, or else the warm-up."""
    stages = {span.stage for span in record.spans}
    if "training" in stages:
        return "training"
    if "evaluation" in stages:
        return "evaluation"
    return "warm-up"


def steady(record: Record) -> Totals:
    """Return the totals of the loop at steady state, which is its `main_stage`."""
    return stage_totals(record, main_stage(record))


def whole(record: Record) -> Totals:
    """Return the totals of the whole cell, with each stage estimated separately.

    In the record of a running cell, time that no span covers yet is left out.
    """
    return Totals.together([stage_totals(record, stage) for stage in get_args(Stage)])


def time_weighted_mean(readings: Iterable[Reading], field: ReadingField) -> float | None:
    """Return the mean of one field of the readings, or None if none has it."""
    known = [reading for reading in readings if getattr(reading, field) is not None]
    known_s = sum(reading.seconds for reading in known)
    if not known_s:
        return None
    integral: float = sum(getattr(reading, field) * reading.seconds for reading in known)
    return integral / known_s


def _ratio(part: float, total: float) -> float:
    return part / total if total else 0.0


def _scale_phases(seconds_by_phase: Mapping[str, float], scale: float) -> dict[str, float]:
    """Return the scaled seconds of every phase, including those that the mapping lacks."""
    return {name: seconds_by_phase.get(name, 0.0) * scale for name in PHASES}
