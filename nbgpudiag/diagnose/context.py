"""A record, with the figures that several rules need."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from statistics import fmean

from nbgpudiag.record.model import COMPUTE_PHASES, Call, Gpu, LineSample, Loader, Location, Reading, Record, Stage
from nbgpudiag.record.totals import Totals, main_stage, stage_totals

CROWDED = 0.25  # of the time queueing for a core; one busy process too many on two cores gives a third
MANY_CALLS = 8  # a step; a batch of several tensors, or a few logged values, needs fewer
NVML_DELAY_S = 0.4  # a reading describes a period that ended up to a period ago


class Context:
    """`loop` is the steady loop, of which every share is a part; `judged` is the stages that the rules look at."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.training, self.evaluation = stage_totals(record, "training"), stage_totals(record, "evaluation")
        self.loop = self.judged = Totals.together([self.training, self.evaluation])
        self.stages: tuple[Stage, ...] = ("training", "evaluation")

    def leave_out_evaluation(self) -> None:
        self.judged, self.stages = self.training, ("training",)

    def share(self, seconds: float) -> float:
        return min(1.0, max(0.0, seconds / self.loop.seconds)) if self.loop.seconds else 0.0

    def per_step(self, seconds: float) -> float:
        return seconds / max(1, self.judged.steps)

    @property
    def samples(self) -> list[LineSample]:
        return [sample for sample in self.record.samples if sample.stage in self.stages]

    def calls(self, phase: str) -> list[Call]:
        return [call for call in self.record.calls if call.phase == phase]

    @property
    def loader(self) -> Loader | None:
        """The one that the loop waited for most."""
        loaders = [one for one in self.record.loaders if one.training or "evaluation" in self.stages]
        return max(loaders, key=lambda one: one.wait_s - one.startup_s, default=None)

    @property
    def batch_size(self) -> int | None:
        totals = self.training if self.training.steps else self.evaluation
        return round(totals.samples / totals.steps) if totals.samples else None

    @cached_property
    def card(self) -> Gpu | None:
        cards = self.record.cards
        return next((card for card in cards if self.record.model.device == f"cuda:{card.index}"), None)

    @cached_property
    def readings(self) -> list[Reading]:
        """The model's card, while the steady loop ran."""
        spans = [span for span in self.record.spans if span.stage == main_stage(self.record)]
        if not self.card or not spans:
            return []
        start, end = spans[0].start_s + NVML_DELAY_S, spans[-1].start_s + spans[-1].seconds
        return [one for one in self.record.readings if one.card == self.card.index and start <= one.time_s <= end]

    def mean_reading(self, name: str) -> float | None:
        known = [one for one in self.readings if getattr(one, name) is not None]
        total_s = sum(one.seconds for one in known)
        return fmean(getattr(one, name) * one.seconds * len(known) / total_s for one in known) if total_s else None

    @cached_property
    def busy(self) -> float:
        """Share of the loop with the GPU at work. The events miss kernels too short to queue up, and NVML does not."""
        measured = None if self.record.utilization_estimated else self.mean_reading("utilization")
        return max(self.share(sum(self.loop.busy.values())), measured or 0.0)

    def idle_s(self, *phases: str) -> float:
        """Seconds of these phases in which the GPU had nothing to do. With no GPU, that is all of them."""
        idle_s = self.judged.idle_s(*phases)
        if not self.record.on_gpu:
            return sum(self.judged.phases[phase] for phase in phases)
        # Work that only NVML saw was launched in the computing phases, and otherwise somewhere else.
        unseen_s = self.busy * self.loop.seconds - sum(self.loop.busy.values())
        computing_s = self.loop.idle_s(*COMPUTE_PHASES)
        if phases == COMPUTE_PHASES:
            return idle_s * max(0.0, 1 - unseen_s / computing_s) if computing_s else 0.0
        return min(idle_s, (1 - self.busy) * self.loop.seconds) if unseen_s > computing_s else idle_s

    @property
    def waiter(self) -> str:
        return "The GPU" if self.record.on_gpu else "The loop"


def by_line(samples: Iterable[LineSample]) -> list[tuple[Location | None, float]]:
    """Lines and their seconds, most first."""
    lines: dict[Location | None, float] = defaultdict(float)
    for sample in samples:
        lines[sample.location] += sample.seconds
    return sorted(lines.items(), key=lambda item: -item[1])


def top_line(samples: Iterable[LineSample]) -> Location | None:
    return next((location for location, _ in by_line(samples) if location), None)


def seconds_of(samples: Iterable[LineSample]) -> float:
    return sum(sample.seconds for sample in samples)
