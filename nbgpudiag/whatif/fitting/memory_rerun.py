"""The part of a memory trial that happens in the sandbox: run the cell within the kernel's room, and see if it fits."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from nbgpudiag.record.model import Location, Record
from nbgpudiag.runtime import allocator
from nbgpudiag.sandbox.rerun import Rerun
from nbgpudiag.whatif import failures
from nbgpudiag.whatif.applied_changes import AppliedChanges
from nbgpudiag.whatif.changes import Changes, Setup
from nbgpudiag.whatif.editing.edited_source import EditedSource
from nbgpudiag.whatif.fitting.course import Course, Progress
from nbgpudiag.whatif.fitting.room import Room
from nbgpudiag.whatif.fitting.short_passes import Longest, ShortPasses


@dataclass(frozen=True)
class MemoryTrial:
    """What one rerun showed."""

    record: Record
    peak_bytes: int  # of the cell's own tensors
    room_bytes: int  # that it was given
    withheld_bytes: int  # that the kernel has, and the rerun had not: the kernel was in its way
    leftover_bytes: int  # that the kernel holds, and the cell does not use
    progress: Progress
    rows: int | None
    longest: Longest | None
    packages: set[str]  # those that the loop runs in
    read_a_loader: bool
    loader_names: list[str]
    loader_made_at: Location | None
    in_effect: bool  # false if it only watched, and a change was not made
    is_whole_cell: bool  # it ran to the cell's end, and no epoch was cut short

    @property
    def ran_out(self) -> bool:
        failure = self.record.failure
        return failure is not None and (failure.out_of_memory or failures.is_out_of_gpu_memory(failure))


@dataclass(frozen=True)
class MemoryRerun:
    """A task for `Sandbox.run`. Its `changes` hold none of the user's objects: see `changes.without_values`."""

    record: Record  # of the profiled run
    changes: Changes
    course: Course
    room: Room
    beside: allocator.Stats | None = None  # the kernel's own, if the rerun shares its allocator
    longest: Longest | None = None
    holds_old_results: bool = False
    source: EditedSource | None = None
    only_watches: bool = False  # the changes are not applied, as `source` is meant to make them

    def __call__(self, rerun: Rerun) -> MemoryTrial:
        loaders = ShortPasses(self.record, self.course.pass_batches, self.changes.get("batch_size"), self.longest)
        progress = Progress(self.course)
        copied = set(rerun.namespace)
        try:
            with ExitStack() as stack:
                room_bytes = self._limit_memory(rerun)
                if self.holds_old_results:
                    self._hold_old_results(rerun)
                setup = Setup(self.record, stack, rerun.replace, rerun.tensors, loaders, rerun.namespace)
                applied = AppliedChanges(self.changes, self.source, rerun, setup, only_watches=self.only_watches)
                stack.enter_context(register_optimizer_step_post_hook(progress.on_update))

                def on_step(training: bool, samples: int) -> None:
                    applied.after_step()
                    if not torch.cuda.is_current_stream_capturing():
                        torch.cuda.synchronize(self.room.gpu)  # or queued steps would outlast the course
                    progress.levels.append(torch.cuda.memory_allocated(self.room.gpu))
                    progress(training, samples)

                record = rerun.run(on_step, setup.pinned)
                if record.outcome == "finished" and record.steps.training:  # no step followed to report the last
                    progress.has_evaluated |= progress.steps > 0 and not record.steps.training[-1]
                in_effect = applied.are_in_effect(record)
        finally:
            loaders.stop_workers()
            loaders.let_go()
        peak_bytes = (record.memory.peak_bytes or 0) if record.memory else 0
        return MemoryTrial(
            record=record,
            peak_bytes=peak_bytes - (self.beside.allocated_bytes if self.beside else 0),
            room_bytes=room_bytes,
            withheld_bytes=self.room.allowed_bytes(copied) - room_bytes,
            leftover_bytes=self.room.leftover_bytes(copied),
            progress=progress,
            rows=loaders.rows,
            longest=loaders.longest,
            packages=applied.packages,
            read_a_loader=loaders.fed_id is not None,
            loader_names=[name for name, loader in rerun.loaders if id(loader) == loaders.fed_id],
            loader_made_at=loaders.made_at,
            in_effect=in_effect,
            is_whole_cell=record.outcome == "finished" and not (self.course.pass_batches and record.loaders),
        )

    def _limit_memory(self, rerun: Rerun) -> int:
        """Give the rerun no more than the cell will have in the kernel, and return how much that is."""
        gpu = self.room.gpu
        rerun.afterwards.callback(torch.cuda.empty_cache)  # the next copy must not land inside this one's blocks
        if not rerun.in_kernel:
            rerun.afterwards.callback(allocator.free_workspaces)
            torch.cuda.reset_peak_memory_stats(gpu)
        beside_bytes = self.beside.reserved_bytes if self.beside else 0
        free_bytes, total_bytes = torch.cuda.mem_get_info(gpu)
        reachable_bytes = free_bytes + torch.cuda.memory_reserved(gpu) - beside_bytes
        room_bytes = min(self.room.allowed_bytes(rerun.namespace), reachable_bytes)

        set_share = torch.cuda.set_per_process_memory_fraction
        rerun.afterwards.callback(set_share, allocator.allowed_share(gpu), gpu)
        set_share(min(1.0, (room_bytes + beside_bytes) / total_bytes), gpu)
        rerun.replace(*allocator.SET_SHARE, lambda *_: None)  # the room allows for the cell's own limit already
        return int(room_bytes)

    def _hold_old_results(self, rerun: Rerun) -> None:
        """Each variable holds as much as it does in the kernel, until the cell assigns to it."""
        for owner in self.room.old_results:
            ballast = torch.empty(owner.bytes, dtype=torch.uint8, device=torch.device("cuda", self.room.gpu))
            for name in owner.held_by:
                held = rerun.namespace.get(name)
                rerun.namespace[name] = _Ballast([*held, ballast] if isinstance(held, _Ballast) else [ballast])


class _Ballast(list[torch.Tensor]):
    """What stands in for a variable's old value."""
