"""Timed reruns of one cell with different changes, made so that they can be compared."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from time import perf_counter
from typing import Any

from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Failure, Record, Steps
from nbgpudiag.record.results import Report
from nbgpudiag.record.totals import main_stage, steady
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.sandbox.effects.file_overlay import FileView
from nbgpudiag.sandbox.exceptions import Refused
from nbgpudiag.sandbox.sandbox import Sandbox
from nbgpudiag.whatif import failures, first_losses, obstacles
from nbgpudiag.whatif.changes import (
    Changes,
    ends_recompiles,
    needs_loader,
    reads_local_copy,
    source_edits,
    step_growth,
    unset_at_start,
    without_values,
)
from nbgpudiag.whatif.changes.base import has_finding
from nbgpudiag.whatif.editing.edited_source import EditedSource
from nbgpudiag.whatif.failures import Failed
from nbgpudiag.whatif.first_losses import StepLosses
from nbgpudiag.whatif.growth_levels import GrowthCourse, Rises
from nbgpudiag.whatif.loader_overrides import RowsRead
from nbgpudiag.whatif.periods import Periods, periods_of
from nbgpudiag.whatif.source_edit import Facts, Sources
from nbgpudiag.whatif.timed_rerun import RerunTiming, TimedRerun
from nbgpudiag.whatif.timing import Block, Pace
from nbgpudiag.whatif.whole_loop import (
    LEAST_MODEL_STEPS,
    evaluates_often,
    first_model_steps,
    has_short_epochs,
    recompile_s_per_step,
)

WINDOW_S = 0.5  # of steady steps in each rerun; many short reruns in turn cancel drift better than a few long ones
WARM_UP_S = 0.12  # the allocator grows, cuDNN chooses its algorithms, and forked pages are copied
# With this share of the loop in rare pauses, reruns are made this many windows long, so that they meet some.
STALLED_SHARE = 0.1
STALLED_WINDOWS = 4
COPYING_S = 1.5  # spent on filling the local copy: three windows of slow reading, whose batches are then replayed
TURNOVERS = 2  # timed for each set of changes; the shorter counts, since a busy machine only adds time
ERROR_PARTS = 4  # a window is cut into this many, whose spread gives its error; neighbouring steps are not independent
UNKNOWN_ERROR = 0.1  # of a single block, which has no spread: wide enough that it decides only a large difference
_LEAST_PART_S = 1e-9  # keeps a rate finite


@dataclass(frozen=True)
class Trial:
    """One timed rerun."""

    throughput: float  # samples per second
    error: float  # its relative standard error, from the spread of the steps
    batch: float  # samples a step
    record: Record
    seconds: float  # all that it took
    cached: bool  # it had to read files that were read before
    in_effect: bool = True  # false if edited source was to make the changes, and did not
    losses: tuple[StepLosses, ...] = ()  # of the first steps
    rises: Rises | None = None  # after `follow_memory`


class TrialRunner:
    """Runs trials in a sandbox, and keeps what one must know of the others."""

    def __init__(self, report: Report, sandbox: Sandbox, source: EditedSource | None = None) -> None:
        """`source` has the edits of the changes that are made by editing it."""
        record = report.record
        self.report = report
        self.record = record
        self.sandbox = sandbox
        self.loader = main_loader(record)
        self.training = main_stage(record) != "evaluation" and any(record.steps.training)
        self.whole_passes = has_short_epochs(record)
        self.waits_for_files = has_finding(report, FindingKind.SLOW_STORAGE)
        self.across_epochs = bool(self.loader and self.loader.passes > 1)
        self.first_model_steps = first_model_steps(record)
        self.times_compiles = has_finding(report, FindingKind.RECOMPILING)
        self.counts_samples = True
        self.leads: list[tuple[Changes, float]] = []  # each trial's changes, and its `RerunTiming.lead_s`
        self.missed_period: int | None = None  # an interval, in steps, that was longer than a trial
        self._source = source
        self._periods = Periods()
        self._evaluation_ends_pass = False
        self._recompile_s = 0.0  # added to each step that may still recompile
        self._small_record = without_tables(record)
        self._rows_read = self._unread_rows()
        self._hide_after: float | None = None
        self._has_made_steps = False
        self._turnovers: dict[str, list[float]] = {}  # by the changes
        self._copied: dict[float, RerunTiming] = {}  # by the growth of a batch: the rerun that filled the local copy
        self._latest: RerunTiming | None = None
        self._growth: GrowthCourse | None = None

    def follow_memory(self, course: GrowthCourse) -> None:
        """From here on, trials go through this course whatever their timing, and report what a step adds."""
        self._growth = course
        self.whole_passes = False
        self.across_epochs = False

    def include_evaluation(self) -> None:
        """Time from one evaluation to a later one, where it is a finding and comes often enough."""
        is_a_finding = has_finding(self.report, FindingKind.EVALUATION)
        if is_a_finding and self.training and not self.whole_passes and evaluates_often(self.record):
            self.whole_passes = True
            self._evaluation_ends_pass = True

    def time_whole_periods(self, changes: Changes) -> None:
        """Time each side over whole intervals of any chore that the changes make rarer or more frequent."""
        start = self.sandbox.start
        self._periods = periods_of(Sources(Facts.of(self.report, start)), start, self._source, changes)

    def spread_recompiles(self) -> None:
        """Count the run's own recompiles, spread over its steps. A rerun's first steps have too many."""
        self.times_compiles = False
        self._recompile_s = recompile_s_per_step(self.record)

    def _unread_rows(self) -> RowsRead | None:
        """Where the run waited for files and left some unread, the reruns read those, which no cache holds."""
        loader = self.loader
        if loader and self.waits_for_files and loader.passes == 1 and loader.batches < (loader.length or 0):
            return RowsRead(loader.samples)
        return None

    @property
    def facts(self) -> Facts:
        """For the code to keep. There must have been a trial."""
        latest = self._latest
        assert latest
        return replace(
            Facts.of(self.report, self.sandbox.start),
            loader_names=latest.loader_names,
            made_at=latest.loader_made_at,
            packages=latest.packages,
        )

    @property
    def epoch_samples(self) -> float | None:
        """The samples in one epoch, or None if the run did not show that."""
        loader = self.loader
        if not loader or not loader.batches or not loader.samples:
            return None
        if loader.passes > 1 and loader.batches < (loader.length or math.inf) * (loader.passes - 1):
            return loader.samples / loader.passes  # the loop leaves each pass early
        if loader.length:
            return loader.length * loader.samples / loader.batches
        return loader.samples if self.record.outcome == "finished" else None

    def trial(self, changes: Changes, most_s: float) -> Trial:
        """`most_s` is as in `Pace`. Raises Failed, and what `Sandbox.run` raises."""
        return self._timed(self._task(changes, self._source if source_edits(changes) else None, most_s))

    def check(self, changes: Changes, source: EditedSource, most_s: float) -> Trial:
        """A trial of edited source that is meant to make the changes by itself. It raises as `trial` does."""
        return self._timed(replace(self._task(changes, source, most_s), only_watches=True))

    def first_losses(self, changes: Changes, most_s: float, *, reseeds: bool) -> tuple[StepLosses, ...]:
        """An untimed rerun of the first steps, with changes that edit no source. Raises what `Sandbox.run` raises."""
        task = self._task(changes, None, most_s)
        pace = replace(task.pace, most_steps=first_losses.STEPS)
        return self._once(replace(task, pace=pace, rows_read=None, reseeds=reseeds)).losses

    def _task(self, changes: Changes, source: EditedSource | None, most_s: float) -> TimedRerun:
        pace = replace(self._pace(most_s), period_steps=self._periods.after if changes else self._periods.before)
        if self.first_model_steps:
            steps = self.first_model_steps / step_growth(self.record, changes)
            pace = replace(pace, most_steps=max(LEAST_MODEL_STEPS, steps))
        if self._growth:
            pace = replace(pace, window_s=math.inf, most_s=math.inf, most_steps=math.inf)
        asked = without_values(changes)
        return TimedRerun(self._small_record, asked, pace, self._rows_read, source=source, growth=self._growth)

    def _timed(self, task: TimedRerun) -> Trial:
        if reads_local_copy(task.changes):
            task = self._after_copying_files(task)
        turnovers = self._turnovers.setdefault(repr(task.changes), [])
        times_turnover = self.across_epochs and not self.whole_passes and len(turnovers) < TURNOVERS
        began_s = perf_counter()
        timing = self._run(replace(task, times_turnover=times_turnover))
        if times_turnover:
            turnovers.append(timing.turnover_s)
        if not timing.blocks:
            raise Failed(
                f"The rerun made {timing.steps} training steps, too few to time. Give the cell more data or epochs."
            )
        self.leads.append((task.changes, timing.lead_s))
        if not timing.counts_samples:
            self.counts_samples = False

        seconds = sum(block.seconds for block in timing.blocks)
        samples = sum(block.samples for block in timing.blocks)
        steps = sum(block.steps for block in timing.blocks)
        if steps < task.pace.period_steps:
            self.missed_period = task.pace.period_steps
        restart_s = self._restart_s(min(turnovers, default=0.0), timing.record, seconds / steps)
        if self.epoch_samples:
            seconds += restart_s * samples / self.epoch_samples
        if not ends_recompiles(task.changes):
            seconds += steps * self._recompile_s
        return Trial(
            throughput=samples / seconds,
            error=_error(timing.blocks),
            batch=samples / steps,
            record=timing.record,
            seconds=perf_counter() - began_s,
            cached=bool(timing.rows_read and timing.rows_read.ran_out),
            in_effect=timing.in_effect,
            losses=timing.losses,
            rises=timing.rises,
        )

    def _pace(self, most_s: float) -> Pace:
        loop = steady(self.record)
        stage = main_stage(self.record)
        stalled_s = sum(sum(span.stalls.values()) for span in self.record.spans if span.stage == stage)
        window_s = WINDOW_S * STALLED_WINDOWS if stalled_s > STALLED_SHARE * loop.seconds else WINDOW_S
        return Pace(
            window_s=window_s,
            most_s=most_s,
            step_s=loop.step_s or 0.0,
            warm_up_s=WARM_UP_S,
            training=self.training,
            whole_passes=self.whole_passes,
            evaluation_ends_pass=self._evaluation_ends_pass,
            times_compiles=self.times_compiles,
        )

    @staticmethod
    def _restart_s(turnover_s: float, record: Record, step_s: float) -> float:
        """What an epoch's end adds. Its first batch's loading is in the steps already, as far as they wait for data."""
        loader = main_loader(record)
        workers = loader.num_workers if loader else 0
        waited_s = step_s * workers * steady(record).share("data")
        return max(0.0, turnover_s - waited_s)

    def _run(self, task: TimedRerun) -> RerunTiming:
        """Run a task, a second time if that can help. Raises Failed or Refused if it still gives nothing to time."""
        timing = self._once(task)
        if failures.is_out_of_gpu_memory(timing.record.failure):
            if self.sandbox.make_room():
                timing = self._once(task)
        elif not self._has_made_steps and timing.steps <= 1:
            timing = self._without_the_runs_files(task) or timing
        if timing.steps > 1:
            self._has_made_steps = True
        if timing.record.outcome == "failed":
            failure = timing.record.failure or Failure(timing.record.error or "an error", "")
            if failures.spoils_cuda_context(failure):
                self.sandbox.restart()
            raise failures.explained(failure, task.changes)
        if needs_loader(task.changes) and not timing.read_a_loader:
            raise Refused(obstacles.UNCHANGEABLE)
        self._rows_read = timing.rows_read or self._rows_read
        self._latest = timing
        return timing

    def _without_the_runs_files(self, task: TimedRerun) -> RerunTiming | None:
        """A cell that makes no step may have resumed from the profiled run's own last checkpoint."""
        self._hide_after = self.sandbox.start.time
        timing = self._once(task)
        if timing.steps > 1:
            return timing
        self._hide_after = None
        return None

    def _once(self, task: TimedRerun) -> RerunTiming:
        copy_from = None
        if reads_local_copy(task.changes):
            storage = self.record.storage
            copy_from = storage.mount if storage and storage.mount else "/"
        self.sandbox.start_without(unset_at_start(task.changes))
        view = FileView(hide_after=self._hide_after, copy_from=copy_from)
        return self.sandbox.run(task, view, adapts=not task.only_watches)  # a check is not worth less protection

    def _after_copying_files(self, task: TimedRerun) -> TimedRerun:
        """An untimed rerun copies what it reads. The timed ones then draw the same batches, again and again."""
        growth = step_growth(self.record, task.changes)
        if growth not in self._copied:
            self._copied[growth] = self._copy_files(task)
        copying = self._copied[growth]
        has_one_loader = sum(loader.training for loader in self.record.loaders) <= 1  # or their batches would mix
        replay: list[Any] = copying.drawn if has_one_loader else []
        if replay:
            return replace(task, replay=replay, rows_read=None)
        return replace(task, pace=replace(task.pace, most_steps=copying.steps))

    def _copy_files(self, task: TimedRerun) -> RerunTiming:
        deadline = self.sandbox.deadline
        status = deadline.status
        deadline.announce("Copying the files that the rerun needs")
        pace = replace(task.pace, window_s=COPYING_S, most_s=2 * COPYING_S)
        timing = self._run(replace(task, pace=pace, reports_drawn=True))
        if not any(self.sandbox.scratch.local_copies.iterdir()):
            raise Refused(
                "The loop opened no data file that could be copied: its data is in memory, was opened before the "
                "cell, or is read by a library that cannot be followed. Copy the data by hand and change its path."
            )
        deadline.announce(status)
        return timing


def without_tables(record: Record) -> Record:
    """Return the record without its long tables, so that it is quick to send to a rerun."""
    return replace(record, steps=Steps(), samples=(), readings=(), kernels=None)


def _error(blocks: list[Block]) -> float:
    """Return the relative standard error of the blocks' throughput."""
    count = min(ERROR_PARTS, len(blocks))
    if count < 2:
        return UNKNOWN_ERROR
    log_rates = []
    for number in range(count):
        part = blocks[number * len(blocks) // count : (number + 1) * len(blocks) // count]
        samples = sum(block.samples for block in part)
        seconds = sum(block.seconds for block in part)
        log_rates.append(math.log(max(1, samples) / max(_LEAST_PART_S, seconds)))
    return stdev(log_rates) / math.sqrt(count)


def mean_throughput(trials: list[Trial]) -> float:
    """Return the geometric mean, since it is ratios that are compared."""
    return math.exp(fmean(math.log(trial.throughput) for trial in trials))
