"""The part of a trial that happens in the sandbox: make the changes, run the cell, and time its steps."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from nbgpudiag.record.model import Location, Record
from nbgpudiag.sandbox.effects.scope import refuse
from nbgpudiag.sandbox.rerun import Rerun
from nbgpudiag.whatif import changes
from nbgpudiag.whatif.applied_changes import AppliedChanges
from nbgpudiag.whatif.changes import Changes, Setup
from nbgpudiag.whatif.editing.edited_source import EditedSource
from nbgpudiag.whatif.first_losses import FirstLosses, StepLosses
from nbgpudiag.whatif.growth_levels import GrowthCourse, GrowthMeter, Rises
from nbgpudiag.whatif.loader_overrides import Loaders, RowsRead
from nbgpudiag.whatif.timing import Block, Pace, StepTimer


@dataclass(frozen=True)
class RerunTiming:
    """What one rerun showed."""

    record: Record  # without its warm-up
    steps: int
    blocks: list[Block]  # at steady state
    counts_samples: bool
    turnover_s: float  # from one epoch's end to the next one's first batch, if that was timed
    packages: set[str]  # those that the loop runs in
    read_a_loader: bool  # training did, and one that can be changed
    loader_names: list[str]
    loader_made_at: Location | None
    drawn: list[Any]  # the batches of indices, if they were asked for
    rows_read: RowsRead | None
    in_effect: bool  # false if it only watched, and a change was not made
    lead_s: float  # until its first step ended, and in later steps that compiled
    losses: tuple[StepLosses, ...]  # of the first steps
    rises: Rises | None = None  # if it followed memory


@dataclass(frozen=True)
class TimedRerun:
    """A task for `Sandbox.run`. Its `changes` hold none of the user's objects: see `changes.without_values`."""

    record: Record  # of the profiled run
    changes: Changes
    pace: Pace
    rows_read: RowsRead | None = None
    replay: list[Any] | None = None
    times_turnover: bool = False
    reports_drawn: bool = False
    source: EditedSource | None = None
    only_watches: bool = False  # the changes are not applied, as `source` is meant to make them
    reseeds: bool = False  # PyTorch draws other random numbers after the first step
    growth: GrowthCourse | None = None  # it follows memory, and ends with this course

    def __call__(self, rerun: Rerun) -> RerunTiming:
        if rerun.in_kernel and (reason := changes.kernel_obstacle(self.changes)):
            refuse(reason)
        loaders = Loaders(self.record, self.pace.whole_passes)
        loaders.replay = self.replay or []
        loaders.rows_read = self.rows_read
        meter = GrowthMeter(self.growth) if self.growth else None
        try:
            with ExitStack() as stack:
                setup = Setup(self.record, stack, rerun.replace, rerun.tensors, loaders, rerun.namespace)
                applied = AppliedChanges(self.changes, self.source, rerun, setup, only_watches=self.only_watches)

                def on_block(steps: int) -> None:
                    if steps:
                        applied.after_step()

                timer = StepTimer(self.pace, loaders, changes.timed_card(self.record, self.changes), on_block)
                first_losses = FirstLosses(loaders, reseeds=self.reseeds)
                first_losses.install(rerun.patches)
                if self.record.on_gpu:  # the copy has only the host's random state, and each rerun needs the same
                    torch.cuda.manual_seed_all(torch.initial_seed())

                def on_step(training: bool, samples: int) -> None:
                    if training:
                        first_losses.end_step(samples)
                    if timer.steps or not setup.is_preparing():
                        timer(training, samples)
                    if meter:
                        meter.on_step()

                record = rerun.run(on_step, setup.pinned)
                losses = () if rerun.failure else first_losses.read()
                in_effect = applied.are_in_effect(record)
            drawn = loaders.drawn[: timer.steps] if self.reports_drawn else []
            times_turnover = self.times_turnover and loaders.workers and not rerun.failure
            turnover_s = loaders.time_turnover() if times_turnover else 0.0
        finally:
            loaders.stop_workers()
            loaders.let_go()
        return RerunTiming(
            record=_without_warm_up(record, timer),
            steps=timer.steps,
            blocks=[] if rerun.failure else [replace(block, event=None) for block in timer.steady()],
            counts_samples=timer.counts_samples,
            turnover_s=turnover_s,
            packages=applied.packages,
            read_a_loader=loaders.fed_id is not None,
            loader_names=[name for name, loader in rerun.loaders if id(loader) == loaders.fed_id],
            loader_made_at=loaders.made_at,
            drawn=drawn,
            rows_read=loaders.rows_read,
            in_effect=in_effect,
            lead_s=timer.first_s - timer.began_s,
            losses=losses,
            rises=meter.rises if meter else None,
        )


def _without_warm_up(record: Record, timer: StepTimer) -> Record:
    """Warm-up, and the batches that were thrown away, are no part of the breakdown."""
    spans = tuple(span for span in record.spans if span.start_s >= timer.warm_s - timer.began_s)
    return replace(record, spans=spans) if any(span.steps for span in spans) else record
