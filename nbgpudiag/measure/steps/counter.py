"""The course of the run, step by step: counts, stages, and when to stop."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import perf_counter

from nbgpudiag.measure.sampling.lines import LineProfiler
from nbgpudiag.measure.steps.boundaries import Step
from nbgpudiag.measure.timing.bursts import Bursts
from nbgpudiag.measure.timing.phase_tracker import Pause
from nbgpudiag.record.model import Stage
from nbgpudiag.runtime.halt import Halt, unwind

WARM_UP_STEPS = {True: 2, False: 1}  # training and evaluation: lazy set-up, cuDNN's choices, optimizer state
INSPECT_EVERY_S = 3.0


class StepCounter:
    def __init__(
        self,
        bursts: Bursts,
        lines: LineProfiler,
        steps: int | None,
        seconds: float | None,
        on_step: Callable[[bool, int], None] | None,
    ) -> None:
        self.bursts, self.lines, self.on_step = bursts, lines, on_step
        self._max_steps, self._max_s = steps or math.inf, seconds or math.inf
        self._counts = {True: 0, False: 0}
        self.stop_reason: str | None = None
        self.curious = True  # this step's model and device are worth a look
        self._curious_at = 0.0

    @property
    def steps(self) -> int:
        return self._counts[True] + self._counts[False]

    def _count(self, step: Step) -> Stage:
        training = step.backwards > 0
        count = self._counts[training] = self._counts[training] + 1
        return "warm-up" if count <= WARM_UP_STEPS[training] else "training" if training else "evaluation"

    def step_ended(self, step: Step | None, at: float) -> None:
        """The next one is about to compute. With no `step`, it is the first."""
        stage = self._count(step) if step else "outside"
        training, samples = (step.backwards > 0, step.samples) if step else (False, 0)
        self.curious = at > self._curious_at
        if self.curious and stage not in ("outside", "warm-up"):
            self._curious_at = at + INSPECT_EVERY_S
        if self.lines.sampler.tally:
            self.lines.file_under(stage)
        self.bursts.add(stage, training, samples, at)
        if step and self.on_step:
            try:
                self.on_step(training, samples)
            except Halt as halt:
                unwind(halt)
        self.may_halt(0)

    def steps_ended(self, training: bool, samples: list[int], ends: list[float], pauses: list[list[Pause]]) -> None:
        """Many at once, all at steady state."""
        self._counts[training] += len(ends)
        self.bursts.add_many("training" if training else "evaluation", samples, ends, pauses)

    def leeway(self, training: bool) -> tuple[float, float]:
        """How many steps may pass, and until when, before anything must be decided."""
        steps, until = self.bursts.leeway()
        if self._counts[training] <= WARM_UP_STEPS[training]:
            steps = 0
        return min(steps, self._max_steps - self.steps - 2), min(until, self.bursts.ledger.origin + self._max_s)

    def may_halt(self, open_steps: int) -> None:
        if self.steps + open_steps >= self._max_steps:
            self.stop_reason = self.stop_reason or f"Stopped after {self._max_steps} steps, as asked."
        elif self._max_s < math.inf and perf_counter() - self.bursts.ledger.origin >= self._max_s:
            self.stop_reason = self.stop_reason or f"Stopped after {self._max_s:g} s, as asked."
        if self.stop_reason:
            unwind(Halt())

    def finish(self, step: Step | None, ended_at: float, drained_at: float) -> None:
        if not self.bursts.finished:
            last = (self._count(step), step.backwards > 0, step.samples, ended_at) if step else None
            self.bursts.finish(last, drained_at)
