"""A window of steps: some that were not timed, and then usually a burst. It is the unit of aggregation."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nbgpudiag.measure.timing.cuda_events import EventTimer, Stamp
from nbgpudiag.measure.timing.phase_tracker import Mark, Pause
from nbgpudiag.record.model import Stage

# An agent's acting is part of the step that follows it. But it has rows of its own, since a rollout is too unlike the
# updates after it for a few timed ones to stand for both.
RowStage = Stage | Literal["acting"]
STEADY_STAGES: tuple[RowStage, ...] = ("training", "evaluation", "acting")
NOT_STEPS: tuple[RowStage, ...] = ("outside", "acting")
CoreTime = tuple[float, float]  # seconds in which the training thread was on a core, and queued for one
Memory = tuple[int | None, int | None]  # bytes in use on the GPU and on the host


class Timing(NamedTuple):
    """The marks of one timed step."""

    marks: list[Mark]
    events: EventTimer | None
    pause_s: float  # a longer segment is a rare pause, and stands for no other step


class Anchor(NamedTuple):
    """An event that was recorded just after an untimed step, and shows when the GPU finished that step."""

    stamp: Stamp
    events: EventTimer
    recorded_at: float
    host_end: float  # the step's end if the GPU had no work left at the event


@dataclass
class StepWindow:
    """A row for each step, each action, or the time outside the loop. Rows are kept by column, to extend cheaply."""

    stages: list[RowStage] = field(default_factory=list)
    training: list[bool] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)  # -1 where unknown
    host_s: list[float] = field(default_factory=list)
    timings: dict[int, Timing] = field(default_factory=dict)  # of the timed steps, by row
    anchors: dict[int, Anchor] = field(default_factory=dict)  # of untimed steps that may end a stage, by row
    pauses: dict[int, list[Pause]] = field(default_factory=dict)  # of the untimed steps, by row
    ends_at: float | None = None  # when the GPU finished the window, where that is known without an event
    memory: Memory = (None, None)
    core_time: CoreTime | None = None  # within the window
    turn: int = 0  # in a sweep
    follows_rollout: bool = False  # the evaluation steps of all earlier windows have turned out to be acting
    begins_second_rollout: bool = False

    @property
    def rows(self) -> int:
        return len(self.stages)

    def append(self, stage: RowStage, training: bool, samples: int, host_s: float) -> None:
        self.stages.append(stage)
        self.training.append(training)
        self.samples.append(samples)
        self.host_s.append(host_s)

    def extend(self, stage: RowStage, samples: list[int], host_s: list[float]) -> None:
        """Append several steps of one steady stage."""
        count = len(host_s)
        self.stages += [stage] * count
        self.training += [stage == "training"] * count
        self.samples += samples
        self.host_s += host_s

    def ready(self) -> bool:
        """Whether the GPU has reached the window's last event, so that all of its events can be read."""
        last_anchor = next(reversed(self.anchors.values()), None)
        if last_anchor and not last_anchor.events.done(last_anchor.stamp):
            return False
        for timing in reversed(self.timings.values()):
            for mark in reversed(timing.marks):
                if mark.stamp and timing.events:
                    return timing.events.done(mark.stamp)
        return True
