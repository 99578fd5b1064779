"""All that a comparison needs of one run, as a few numbers and words. A cell's history keeps these and no more."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from nbgpudiag.comparing.conditions import describe_conditions
from nbgpudiag.comparing.noise import Noise, measure_noise
from nbgpudiag.diagnose import crowding
from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import CellIdentity, Record, Stage, Storage
from nbgpudiag.record.ranks import throughput
from nbgpudiag.record.totals import Totals, main_stage, stage_totals, steady
from nbgpudiag.record.vocabulary import Activity

LEAST_STEPS = 3  # with fewer there is no spread to speak of; a trace on the profiler's usual schedule has this many


@dataclass(frozen=True)
class Pace:
    """The speed of one run, its noise, and the conditions under which it ran."""

    stage: Stage  # of the main steps: training, unless the cell only evaluates
    main: Totals  # of those steps at steady state
    main_noise: Noise
    samples: float  # of those steps on all ranks; 0 if unknown
    all_samples: int  # of one rank's steps of that kind with their warm-up, or else the number of those steps
    outcome: str
    from_trace: bool
    evaluation_s: float  # beside training
    evaluation_noise: Noise
    evaluation_rounds: int  # between training steps
    once_s: float  # after the last step, and in compiling again
    before_loop_s: float  # set-up and warm-up
    gpu_share: float  # of the loop's time, in which the GPU was at work
    crowding: float  # the share of the time in which other processes held the loop up
    queued_share: float  # the share in which the training thread queued for a core, behind anyone
    cpu_share: float  # the share in which the loop or its workers computed, and the GPU did not
    cpu_speed: float | None  # of their cores meanwhile, as in `LineSample`
    storage: Storage | None
    workers: int
    file_wait_s: float  # the seconds of a step that loading waited for files, divided among its workers
    first_pass_s: float | None  # how much longer the steps took for the first pass being slower; None with one pass
    cell: CellIdentity | None
    conditions: dict[str, str]

    @property
    def is_measured(self) -> bool:
        """Whether there are enough steady steps to compare."""
        return self.stage != "warm-up" and self.main.steps >= LEAST_STEPS and self.main.seconds > 0

    @property
    def batch_size(self) -> int | None:
        """The mean samples in a step, of all ranks."""
        return round(self.samples / self.main.steps) if self.samples and self.main.steps else None


def measure_pace(record: Record) -> Pace:
    """Reduce a record to its `Pace`."""
    context = Context(_with_steady_queueing(record))
    stage = main_stage(record)
    main = steady(record)
    trains = stage == "training"
    loader = main_loader(record)
    once_s = _after_loop_s(record) + (record.compiling.recompile_s if record.compiling else 0.0)
    gpu_share = min(1.0, context.busy) if record.on_gpu else 0.0
    cpu_s, cpu_speed = _cpu_use(record, stage)
    return Pace(
        stage=stage,
        main=main,
        main_noise=measure_noise(record, stage),
        samples=(throughput(record) or 0.0) * main.seconds,
        all_samples=_count_all_samples(record, trains=trains),
        outcome=record.outcome,
        from_trace=record.from_trace,
        evaluation_s=stage_totals(record, "evaluation").seconds if trains else 0.0,
        evaluation_noise=measure_noise(record, "evaluation") if trains else Noise(),
        evaluation_rounds=_count_evaluation_rounds(record),
        once_s=0.0 if record.from_trace else once_s,
        before_loop_s=_before_loop_s(record, stage),
        gpu_share=gpu_share,
        crowding=crowding.lost_share(context),
        queued_share=context.queued_share,
        cpu_share=min(1 - gpu_share, cpu_s / main.seconds) if main.seconds else 0.0,
        cpu_speed=cpu_speed,
        storage=record.storage,
        workers=loader.num_workers if loader else 0,
        file_wait_s=_file_wait_s(record),
        first_pass_s=_first_pass_s(record, stage),
        cell=record.cell,
        conditions=describe_conditions(record),
    )


def _with_steady_queueing(record: Record) -> Record:
    """Return the record as if the whole run had queued for a core as its steady loop did. Set-up is not compared."""
    spans = [span for span in record.spans if span.stage in ("training", "evaluation") and span.queued_s is not None]
    seconds = sum(span.seconds for span in spans)
    if not seconds:
        return record
    share = min(1.0, sum(span.queued_s or 0.0 for span in spans) / seconds)
    return replace(record, machine=replace(record.machine, queued_s=share * record.wall_s))


def _cpu_use(record: Record, stage: Stage) -> tuple[float, float | None]:
    """Return the CPU seconds of the steady loop and its workers, and their cores' mean speed."""
    samples = [sample for sample in record.samples if sample.stage == stage or sample.worker]
    uses = [(sample.cpu_s, sample.cpu_speed) for sample in samples if sample.cpu_s and sample.cpu_speed]
    if not uses:
        return 0.0, None
    cpu_s = sum(seconds for seconds, _ in uses)
    mean_speed = sum(seconds * speed for seconds, speed in uses) / cpu_s
    return cpu_s, mean_speed


def _count_all_samples(record: Record, *, trains: bool) -> int:
    """Count the samples of all training steps, or all evaluation steps. A step of unknown size counts as one."""
    is_of_kind = np.asarray(record.steps.training, bool) == trains
    samples = np.asarray(record.steps.samples)[is_of_kind]
    return int(samples.clip(min=1).sum())


def _count_evaluation_rounds(record: Record) -> int:
    """Count the evaluations that have training steps before and after them."""
    training_rows = np.flatnonzero(record.steps.training)
    return int((np.diff(training_rows) > 1).sum())


def _before_loop_s(record: Record, stage: Stage) -> float:
    start_s = min((span.start_s for span in record.spans if span.stage == stage), default=0.0)
    return sum(span.seconds for span in record.spans if span.start_s < start_s and span.stage != "evaluation")


def _after_loop_s(record: Record) -> float:
    """Return the seconds after the last step, without imports, which only a process's first run pays for."""
    loop_starts = [span.start_s for span in record.spans if span.stage != "outside"]
    if not loop_starts:
        return 0.0
    last_start_s = max(loop_starts)
    seconds = sum(span.seconds for span in record.spans if span.stage == "outside" and span.start_s > last_start_s)
    for sample in record.samples:
        is_after_loop = sample.stage == "outside" and sample.mean_time_s > last_start_s and not sample.worker
        if is_after_loop and sample.activity in (Activity.IMPORT, Activity.PROFILER):
            seconds -= sample.seconds
    return max(0.0, seconds)


def _file_wait_s(record: Record) -> float:
    loader = main_loader(record)
    if not record.storage or not loader or not loader.effort or not loader.effort.batches:
        return 0.0
    return loader.effort.waiting_s / loader.effort.batches / max(1, loader.num_workers)


def _first_pass_s(record: Record, stage: Stage) -> float | None:
    loader = main_loader(record)
    if not loader or not loader.length or loader.batches < 2 * loader.length:
        return None
    spans = [span for span in record.spans if span.stage == stage]
    everything = Totals.of(spans)
    later = Totals.of(spans[len(spans) // 2 :])
    return max(0.0, everything.seconds - everything.steps * (later.step_s or 0.0))
