"""Counting ended steps, giving each its stage, and ending the run when a limit is reached."""

from __future__ import annotations

import math
from collections.abc import Callable

from nbgpudiag.measure.sampling.lines import LineProfiler
from nbgpudiag.measure.steps.acting import ActingDetector
from nbgpudiag.measure.steps.step import Step
from nbgpudiag.measure.steps.sweep import Sweep
from nbgpudiag.measure.timing.bursts import Bursts, EndedStep
from nbgpudiag.measure.timing.clock import Clock
from nbgpudiag.measure.timing.phase_tracker import Pause
from nbgpudiag.measure.timing.window import STEADY_STAGES, RowStage
from nbgpudiag.record.model import Stage
from nbgpudiag.runtime.halt import Halt, unwind

# The first steps pay for lazy set-up and cuDNN's choices. In training, the optimizer's state adds one more.
WARM_UP_STEPS: dict[Stage, int] = {"training": 2, "evaluation": 1}
INSPECT_EVERY_S = 3.0  # a look at the model costs far more than a step's probes, and the model rarely changes
LIMIT_MARGIN_STEPS = 2  # the fast path ends this early, since only the full path can stop at an exact step

OnStep = Callable[[bool, int], None]  # is given whether the step trained, and its number of samples


class StepCounter:
    """Takes each ended step, and hands it on to the bursts, the line profiler and `on_step`."""

    def __init__(
        self,
        clock: Clock,
        bursts: Bursts,
        lines: LineProfiler,
        max_steps: int | None,
        max_s: float | None,
        on_step: OnStep | None,
    ) -> None:
        self._now = clock.now
        self._bursts = bursts
        self._lines = lines
        self._max_steps = max_steps or math.inf
        self._max_s = max_s or math.inf
        self.on_step = on_step
        self.stop_reason: str | None = None
        self.inspection_due = True  # the model and its device are to be looked at in the step under way
        self.warms_up = False  # the step under way pays for set-up, such as compiling, however late it comes
        self.is_acting = False  # the step under way has begun with an agent's acting
        self._inspect_at = 0.0
        self._counts: dict[Stage, int] = dict.fromkeys(WARM_UP_STEPS, 0)
        self._warm_after = dict(WARM_UP_STEPS)  # the count at which each stage's warm-up ends
        self._acting = ActingDetector()
        self._after_first_rollout = False  # and before the second
        self._in_second_rollout = False
        self.sweep = Sweep()

    @property
    def steps(self) -> int:
        """The steps that have ended, those of the warm-up included."""
        return self._counts["training"] + self._counts["evaluation"]

    def request_stop(self, reason: str) -> None:
        """From any thread. The first reason is the one that is kept."""
        self.stop_reason = self.stop_reason or reason

    def step_ended(self, step: Step | None, at: float) -> None:
        """The next step is about to compute. With no `step`, the next one is the first."""
        ended = self._count(step, at) if step else EndedStep("outside", False, 0, at)
        self.is_acting = ended.stage == "acting"
        if ended.stage == "acting":  # its stack samples wait for the step that it is part of
            self._lines.note_acting()
            self._bursts.add(*ended)
            self.halt_if_due()
            return
        self.inspection_due = at > self._inspect_at or ended.stage == "warm-up"  # the next stage has begun
        if self.inspection_due and ended.stage in STEADY_STAGES:
            self._inspect_at = at + INSPECT_EVERY_S
        if self._lines.sampler.tally:
            self._lines.file_under(ended.stage)
        self._bursts.add(*ended)
        if step and self.on_step:
            try:
                self.on_step(ended.training, ended.samples)
            except Halt as halt:
                unwind(halt)
        self.halt_if_due()

    def stage_of(self, step: Step) -> RowStage:
        """The stage of a step at steady state that has computed all it will."""
        if step.training:
            return "training"
        return "acting" if self._acting.is_acting(step) else "evaluation"

    def steps_ended(
        self, step: Step | None, stage: RowStage, samples: list[int], ends: list[float], pauses: list[list[Pause]]
    ) -> None:
        """Take the steps of the fast path, which are all like `step`."""
        if stage == "acting":
            samples = [0] * len(ends)
        else:
            self._counts[stage] += len(ends)
        if step and ends and stage == "evaluation":
            self._acting.add_undecided(step, len(ends))
        self._bursts.add_untimed(stage, samples, ends, pauses)

    def until_next_check(self, stage: RowStage) -> tuple[float, float]:
        """How many steps may pass without a call to `step_ended`, and until when."""
        steps, deadline = self._bursts.until_next_burst()
        if stage != "acting" and self._counts[stage] <= self._warm_after[stage]:
            steps = 0
        steps_to_limit = self._max_steps - self.steps - LIMIT_MARGIN_STEPS
        time_limit = self._bursts.aggregator.origin + self._max_s
        return min(steps, steps_to_limit), min(deadline, time_limit)

    def halt_if_due(self, uncounted_steps: int = 0) -> None:
        """Unwind the user's code if a stop was requested or a limit is reached."""
        if self.steps + uncounted_steps >= self._max_steps:
            self.request_stop(f"Stopped after {self._max_steps} steps, as asked.")
        elif self._max_s < math.inf and self._now() - self._bursts.aggregator.origin >= self._max_s:
            self.request_stop(f"Stopped after {self._max_s:g} s, as asked.")
        if self.stop_reason:
            unwind(Halt())

    def finish(self, step: Step | None, ended_at: float, drained_at: float) -> None:
        """Count the last step, if any. Safe to repeat after an interrupt."""
        if not self._bursts.finished:
            last = self._count(step, ended_at) if step else None
            self._bursts.finish(last, drained_at)

    def _count(self, step: Step, at: float) -> EndedStep:
        training = step.training
        if training:
            self._learn_from_update(step)
        elif self._acting.is_acting(step):
            if self._after_first_rollout:
                self._after_first_rollout = False
                self._in_second_rollout = True
                self._bursts.begin_second_rollout()
            return EndedStep("acting", False, 0, at)
        else:
            self._acting.add_undecided(step, 1)
        stage: Stage = "training" if training else "evaluation"
        self._counts[stage] += 1
        if self._counts[stage] <= self._warm_after[stage] or self.warms_up:
            stage = "warm-up"
        self.warms_up = False
        return EndedStep(stage, training, step.samples, at)

    def _learn_from_update(self, step: Step) -> None:
        """A training step shows whether the steps before it were acting, and whether a new model has begun."""
        updates = self._counts["training"]
        actions = self._acting.learn_from(step, updates)
        mostly_acted = actions > self._counts["evaluation"] / 2
        if mostly_acted and not updates:
            self._counts["evaluation"] = 0
            self._bursts.recount_as_rollout()
            self._lines.refile("evaluation", "warm-up")
            self._after_first_rollout = True
        elif self._in_second_rollout:  # as the aggregator does with their time
            self._in_second_rollout = False
            self._lines.refile("training", "warm-up")
        if self.sweep.begins_turn(step.trained_module, updates):
            self._warm_after["training"] = updates + WARM_UP_STEPS["training"]
            self._bursts.begin_turn(len(self.sweep.turns) - 1)
