"""The input of every rule: a record, with the derived figures that several rules need."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from nbgpudiag.diagnose import busy_check
from nbgpudiag.record.main_loader import most_waited_for
from nbgpudiag.record.model import COMPUTE_PHASES, Call, Gpu, LineSample, Loader, Reading, Record, Stage
from nbgpudiag.record.results import Finding
from nbgpudiag.record.totals import ReadingField, Totals, main_stage, stage_totals, time_weighted_mean

# An NVML reading describes a period that ended up to a period ago, so the loop's first readings describe the warm-up.
NVML_DELAY_S = 0.4


@dataclass(frozen=True)
class Context:
    """A read-only view of one record.

    Every share is a part of `loop`, the steady training and evaluation steps. The rules look for causes only in
    the `judged` steps: all of `loop`, or only its training steps once evaluation has a finding of its own.
    """

    record: Record
    judges_evaluation: bool = True
    slowest_rank_findings: tuple[Finding, ...] = ()  # in a distributed job, the diagnosis of that rank's own record

    def without_evaluation(self) -> Context:
        """Return a context in which only the training steps are judged."""
        return replace(self, judges_evaluation=False)

    # Totals

    @cached_property
    def training(self) -> Totals:
        """The steady training steps."""
        return self._checked_totals("training")

    @cached_property
    def evaluation(self) -> Totals:
        """The steady evaluation steps."""
        return self._checked_totals("evaluation")

    def _checked_totals(self, stage: Stage) -> Totals:
        """Return a stage's totals, without the busy time that NVML refutes."""
        totals = stage_totals(self.record, stage)
        return busy_check.without_overcount(self.record, stage, totals, self.overcounted_share)

    @cached_property
    def loop(self) -> Totals:
        """The steady steps of both stages."""
        return Totals.together([self.training, self.evaluation])

    @property
    def judged(self) -> Totals:
        """The steps in which the rules look for causes."""
        return self.loop if self.judges_evaluation else self.training

    def share(self, seconds: float) -> float:
        """Return `seconds` as a share of the loop's time, within 0 to 1."""
        if not self.loop.seconds:
            return 0.0
        share = seconds / self.loop.seconds
        return min(1.0, max(0.0, share))

    def per_step(self, seconds: float) -> float:
        """Return `seconds` divided among the judged steps."""
        return seconds / max(1, self.judged.steps)

    @property
    def batch_size(self) -> int | None:
        """The mean samples in a training step, or in an evaluation step if nothing is trained."""
        totals = self.training if self.training.steps else self.evaluation
        if not totals.samples:
            return None
        return round(totals.samples / totals.steps)

    # The host

    @cached_property
    def samples(self) -> tuple[LineSample, ...]:
        """The stack samples of the judged steps."""
        stages = ("training", "evaluation") if self.judges_evaluation else ("training",)
        return tuple(sample for sample in self.record.samples if sample.stage in stages)

    def samples_in(self, phase: str) -> list[LineSample]:
        """Return the stack samples of one phase of the judged steps."""
        return [sample for sample in self.samples if sample.phase == phase]

    def calls(self, phase: Literal["transfer", "sync"]) -> list[Call]:
        """Return the copies or the synchronizing calls of the judged steps, and those whose stage is unknown."""
        calls = [call for call in self.record.calls if call.phase == phase]
        return [call for call in calls if self.judges_evaluation or call.stage != "evaluation"]

    @cached_property
    def unprobed_waits(self) -> list[LineSample]:
        """The stack samples of waits for the GPU that no probe has timed, such as indexing with a mask."""
        probed = {call.location for call in self.calls("sync")}
        return [sample for sample in self.samples_in("sync") if sample.callee and sample.location not in probed]

    def calls_per_step(self, phase: Literal["transfer", "sync"]) -> float:
        """Return how many of those calls a judged step makes."""
        count = sum(call.count for call in self.calls(phase))
        return count / max(1, self.judged.steps)

    @property
    def slowest_loader(self) -> Loader | None:
        """The loader that the judged steps waited for most. Unlike `main_loader`, it may be one for evaluation."""
        loaders = self.record.loaders
        if self.judges_evaluation:
            return most_waited_for(loaders)
        return most_waited_for(loader for loader in loaders if loader.training)

    @property
    def queued_share(self) -> float:
        """The share of the cell's time in which the training thread queued for a core."""
        if not self.record.wall_s:
            return 0.0
        queued_s = self.record.machine.queued_s or 0.0
        return queued_s / self.record.wall_s

    # The GPU

    @cached_property
    def card(self) -> Gpu | None:
        """The GPU that the model is on."""
        for gpu in self.record.cards:
            if self.record.model.device == f"cuda:{gpu.index}":
                return gpu
        return None

    def card_is_older_than(self, capability: float) -> bool:
        """Return whether the model's GPU is known to be below this compute capability."""
        return self.card is not None and self.card.capability is not None and self.card.capability < capability

    @cached_property
    def readings(self) -> tuple[Reading, ...]:
        """The readings of the model's GPU, while the steady loop ran."""
        stage = main_stage(self.record)
        spans = [span for span in self.record.spans if span.stage == stage]
        if not self.card or not spans:
            return ()
        start_s = spans[0].start_s + NVML_DELAY_S
        end_s = spans[-1].start_s + spans[-1].seconds
        of_model_gpu = (reading for reading in self.record.readings if reading.card == self.card.index)
        return tuple(reading for reading in of_model_gpu if start_s <= reading.time_s <= end_s)

    def mean_reading(self, field: ReadingField) -> float | None:
        """Return the time-weighted mean of one field of `readings`, or None if no reading has it."""
        return time_weighted_mean(self.readings, field)

    @cached_property
    def overcounted_share(self) -> float:
        """The share of the loop's time that CUDA events call busy, and NVML clearly does not."""
        return busy_check.overcounted_share(self.record, self.readings)

    @cached_property
    def busy(self) -> float:
        """The share of the loop's time in which the GPU was at work.

        CUDA events miss kernels that are too short to queue up and NVML does not, so the larger figure counts.
        Where NVML's is clearly the lower, `busy_check` has already brought the other down to it.
        """
        by_events = self.share(self._queued_work_s)
        if self.record.utilization_estimated:
            return by_events
        by_nvml = self.mean_reading("utilization") or 0.0
        return max(by_events, by_nvml)

    def idle_s(self, phase: Literal["data", "transfer", "sync", "other"]) -> float:
        """Return the seconds of a phase of the judged steps in which the GPU had nothing to do.

        With no GPU, that is all of the phase. For the phases that launch kernels, see `compute_idle_s`.
        """
        if not self.record.on_gpu:
            return self.judged.phases[phase]
        idle_s = self.judged.idle_s(phase)
        if self._unqueued_work_s <= self.loop.idle_s(*COMPUTE_PHASES):
            return idle_s
        # More work than fits into the compute phases ran in some other phase, and it is unknown in which.
        all_idle_s = (1 - self.busy) * self.loop.seconds
        return min(idle_s, all_idle_s)

    @property
    def compute_idle_s(self) -> float:
        """The seconds of the judged forward, backward and optimizer phases in which the GPU had nothing to do."""
        if not self.record.on_gpu:
            return self.judged.seconds_in(*COMPUTE_PHASES)
        loop_idle_s = self.loop.idle_s(*COMPUTE_PHASES)
        if not loop_idle_s:
            return 0.0
        # The work that only NVML saw is taken to have run in these phases, as far as it fits.
        truly_idle = max(0.0, 1 - self._unqueued_work_s / loop_idle_s)
        return self.judged.idle_s(*COMPUTE_PHASES) * truly_idle

    @property
    def blocked_s(self) -> float:
        """The seconds in which synchronizing calls made Python wait for the GPU, where it could have run ahead."""
        probed_s = sum(call.blocked_s for call in self.calls("sync"))
        sampled_s = sum(sample.seconds for sample in self.unprobed_waits)
        gpu_work_s = self.busy * self.judged.seconds  # no wait outlasts the work that it waits for
        return probed_s + min(sampled_s, max(0.0, gpu_work_s - probed_s))

    @property
    def _queued_work_s(self) -> float:
        """The loop's GPU work that CUDA events saw."""
        return sum(self.loop.busy.values())

    @property
    def _unqueued_work_s(self) -> float:
        """The loop's GPU work that only NVML saw."""
        return self.busy * self.loop.seconds - self._queued_work_s
