"""Reruns of one cell that show whether it fits, and what is said about one that does."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

import torch

from nbgpudiag.diagnose.memory_cause import MemoryCause, find_cause, ran_out
from nbgpudiag.measure.memory import kernel
from nbgpudiag.record.memory import deletion_line
from nbgpudiag.record.results import Experiment, Report
from nbgpudiag.record.units import size
from nbgpudiag.runtime import allocator
from nbgpudiag.sandbox import plan
from nbgpudiag.sandbox.effects.file_overlay import FileView
from nbgpudiag.sandbox.exceptions import Refused
from nbgpudiag.sandbox.sandbox import Sandbox
from nbgpudiag.whatif import changes, failures, obstacles
from nbgpudiag.whatif.changes import Changes
from nbgpudiag.whatif.editing.edited_source import EditedSource
from nbgpudiag.whatif.failures import Failed
from nbgpudiag.whatif.fitting.course import SHORT_PASS, STEPS_FROM_UPDATE, Course
from nbgpudiag.whatif.fitting.memory_rerun import MemoryRerun, MemoryTrial
from nbgpudiag.whatif.fitting.room import measure_room
from nbgpudiag.whatif.fitting.short_passes import Longest
from nbgpudiag.whatif.growth_levels import rise_a_step
from nbgpudiag.whatif.keep_check import Checked, with_code_checked_by
from nbgpudiag.whatif.source_edit import Facts
from nbgpudiag.whatif.trials import without_tables

LONG_PASS = 70  # batches, for a loop that accumulates gradients: 64 to an update is about the most in use
EVALUATION_WAIT_S = 8.0  # once a rerun has shown that an evaluation comes
BEYOND_FAILURE = 2  # times the samples that the run got through, for an error that only a long rerun meets
SETTLED_SHARE = 0.1  # of the unchanged cell's rise a step; with more, a change may only put the error off
STALE_SHARE = 0.2  # of the room; so much from earlier reruns is worth the seconds that a new process takes
NOTABLE_SHARE = 0.05  # of the room; less would not change the answer by more than its margin
ENDS_DEBUG = "Frees the failed step first, which ends %debug."
FREED = "The failed step's tensors were freed first, which ended %debug."


def prepare_report(report: Report) -> Report:
    """After a failure: free its tensors, and mark the loader as the one that trains if no step got far enough."""
    record = report.record
    if not ran_out(record):
        return report
    kernel.release()
    if not record.loaders or any(loader.training for loader in record.loaders):
        return report
    *earlier, latest = record.loaders
    return replace(report, record=replace(record, loaders=(*earlier, replace(latest, training=True))))


class MemoryTrials:
    """Runs memory trials in a sandbox. The first one that fits shows how far the others must go."""

    def __init__(self, report: Report, sandbox: Sandbox, source: EditedSource | None = None) -> None:
        """`source` has the edits of the changes that are made by editing it. Call `prepare` before a trial."""
        self.report = report
        self.record = report.record
        self.sandbox = sandbox
        self.room = measure_room(plan.gpu_of(self.record) or 0, sandbox.start)
        self.needs_deletion = False  # the kernel's old results must go before the answer fits
        self.failed: MemoryTrial | None = None  # the unchanged rerun that ran out
        self._source = source
        self._small_record = without_tables(self.record)
        self._course = Course()
        self._knows_course = False
        self._longest: Longest | None = None
        self._hide_after: float | None = None
        self._not_parked: str | None = None
        self._copy_bytes: int | None = None  # on the GPU, as the process's first rerun began

    def prepare(self) -> None:
        """Start the sandbox, and clear the GPU for it: an answer near the limit needs all of the room."""
        self.sandbox.prepare()
        try:
            self.sandbox.make_room()
        except Refused as refusal:
            self._not_parked = str(refusal)

    def meets_the_error(self) -> bool:
        """Whether the unchanged cell runs out again. If a short rerun does not, all from here on are long."""
        self.sandbox.deadline.announce("As it is")
        if self._runs_out_unchanged():
            return True
        if find_cause(self.record) in (MemoryCause.LEFTOVERS, MemoryCause.OTHER_PROCESS):  # they have gone since
            return False
        self.go_beyond_the_run()
        self.sandbox.deadline.announce("As it is, up to where it failed")
        return self._runs_out_unchanged()

    def _runs_out_unchanged(self) -> bool:
        trial = self.trial({})
        self.failed = trial if trial.ran_out else None
        return trial.ran_out

    @property
    def samples_of_run(self) -> int:
        return sum(max(span.samples, span.steps) for span in self.record.spans)

    def go_beyond_the_run(self) -> None:
        """From here on, trials have whole epochs, and go well past the point where the profiled run failed."""
        least_samples = BEYOND_FAILURE * self.samples_of_run
        self._course = Course(pass_batches=None, evaluation_wait_s=0.0, least_samples=least_samples)
        self._knows_course = True

    def go_beyond(self, failed: MemoryTrial) -> None:
        """From here on, trials go well past the point where this one ran out, and on while memory rises as it did."""
        least_samples = max(self._course.least_samples, BEYOND_FAILURE * failed.progress.samples)
        settled_bytes = SETTLED_SHARE * (rise_a_step(failed.progress.levels) or math.inf)
        self._course = replace(self._course, least_samples=least_samples, settled_bytes=settled_bytes)

    def trial(self, asked: Changes, *, holds_old_results: bool = False) -> MemoryTrial:
        """Raises Failed for any error of the cell's but running out of memory, and what `Sandbox.run` raises."""
        source = self._source if changes.source_edits(asked) else None
        task = replace(self._task(asked), source=source, holds_old_results=holds_old_results)
        trial = self._run(task)
        if trial.ran_out or self._knows_course:
            return trial
        self._knows_course = True
        if trial.progress.steps and not trial.progress.first_update and self._course.pass_batches:
            self._course = replace(self._course, pass_batches=LONG_PASS)
            trial = self._run(task)
            if trial.ran_out:
                return trial
        first_update = trial.progress.first_update
        batches = max(SHORT_PASS, (first_update or 0) + STEPS_FROM_UPDATE)
        self._course = replace(
            self._course,
            pass_batches=batches if self._course.pass_batches else None,
            awaits_update=first_update is not None,
            evaluation_wait_s=EVALUATION_WAIT_S if trial.progress.has_evaluated else 0.0,
        )
        return trial

    def fits_beside_old_results(self, asked: Changes) -> MemoryTrial | None:
        """Return a trial that began with what the kernel's variables still hold, unless that ran out."""
        self.sandbox.deadline.announce("Beside what your variables hold")
        held_bytes = sum(owner.bytes for owner in self.room.old_results)
        if held_bytes > (1 - NOTABLE_SHARE) * self.room.bytes:
            return None
        with suppress(Failed, RuntimeError):  # the cell looks at them, or they alone do not fit
            trial = self.trial(asked, holds_old_results=True)
            return None if trial.ran_out else trial
        return None

    def _task(self, asked: Changes) -> MemoryRerun:
        return MemoryRerun(self._small_record, changes.without_values(asked), self._course, self.room)

    def _run(self, task: MemoryRerun) -> MemoryTrial:
        trial = self._once(task)
        if len(trial.record.steps.training) <= 1 and not trial.record.failure and self._hide_after is None:
            self._hide_after = self.sandbox.start.time  # it may have resumed from the run's own last checkpoint
            trial = self._once(task)
        if trial.record.failure and not trial.ran_out and trial.progress.steps and self._course.pass_batches:
            self._course = replace(self._course, pass_batches=None)  # the cell may count on whole epochs
            trial = self._once(task)
        if trial.ran_out:
            return trial
        if trial.record.failure:
            raise failures.explained(trial.record.failure, task.changes)
        if changes.needs_loader(task.changes) and not trial.read_a_loader and not task.only_watches:
            raise Refused(obstacles.UNCHANGEABLE)
        if not trial.record.steps.training:
            raise Failed("The rerun made no step, so it does not show what a step needs.")
        return trial

    def _once(self, task: MemoryRerun) -> MemoryTrial:
        was_in_kernel = self.sandbox.in_kernel
        beside = None
        if was_in_kernel:
            torch.cuda.empty_cache()
            beside = allocator.read_stats(self.room.gpu)
        task = replace(task, course=self._course, beside=beside, longest=self._longest)
        trial = self.sandbox.run(task, FileView(hide_after=self._hide_after), adapts=not task.only_watches)
        if self.sandbox.in_kernel != was_in_kernel:  # it has moved there, and its figures include the kernel's
            return self._once(task)
        if self._began_beside_an_earlier_copy(task, trial):
            self.sandbox.restart()
            self._copy_bytes = None
            return self._once(task)
        self._longest = self._longest or trial.longest
        if failures.spoils_cuda_context(trial.record.failure):
            self.sandbox.restart()
        return trial

    def _began_beside_an_earlier_copy(self, task: MemoryRerun, trial: MemoryTrial) -> bool:
        """A library may keep an earlier rerun's model alive, with all that it had gathered. Lightning does."""
        start_bytes = trial.record.memory.start_bytes if trial.record.memory else None
        if start_bytes is None or self.sandbox.in_kernel or task.holds_old_results:
            return False
        if self._copy_bytes is None:
            self._copy_bytes = start_bytes
        return start_bytes - self._copy_bytes > STALE_SHARE * self.room.bytes

    def describe_failure(self, trial: MemoryTrial) -> str:
        """Say where a trial ran out, and what took room from it."""
        assert trial.record.failure
        place = f" at {trial.record.failure.location}" if trial.record.failure.location else ""
        return " ".join([f"It ran out{place}, with {size(trial.room_bytes)} to use.", *self._about_room(trial)])

    def fitting(self, blank: Experiment, trial: MemoryTrial, notes: list[str]) -> Experiment:
        """Return the experiment for changes that fitted in `trial`, with their code and these further notes."""
        sentences = [*self._about_deletion(), _describe_course(trial), *notes, *self._about_room(trial)]
        sentences.append(changes.caution(self.record, blank.changes) or "")
        if ran_out(self.record):
            sentences.append(FREED)
        reason = " ".join(filter(None, [*sentences, *self.sandbox.notes()]))
        measured = replace(
            blank, verdict="fits", reason=reason, peak_bytes=trial.peak_bytes, room_bytes=trial.room_bytes
        )

        def check(source: EditedSource) -> Checked:
            self.sandbox.deadline.announce("Checking the code to keep")
            edited = self._run(replace(self._task(blank.changes), source=source, only_watches=True))
            return Checked(edited.in_effect, "The edited source ran out of memory." if edited.ran_out else None)

        return with_code_checked_by(check, lambda: self.facts(trial), self.sandbox.start, measured)

    def facts(self, trial: MemoryTrial) -> Facts:
        """For the code to keep."""
        facts = Facts.of(self.report, self.sandbox.start)
        return replace(facts, loader_names=trial.loader_names, made_at=trial.loader_made_at, packages=trial.packages)

    def _about_deletion(self) -> list[str]:
        if not self.needs_deletion:
            return []
        held = size(sum(owner.bytes for owner in self.room.old_results))
        return [f"First run `{deletion_line(self.room.old_results)}`: the last attempt has left {held} there."]

    def _about_room(self, trial: MemoryTrial) -> list[str]:
        notes = []
        if trial.leftover_bytes > NOTABLE_SHARE * self.room.bytes:
            notes.append(
                f"That leaves out {size(trial.leftover_bytes)} that the kernel holds and this cell does not use: "
                "see `%gpudiag --memory`."
            )
        if trial.withheld_bytes > NOTABLE_SHARE * self.room.bytes:
            notes.append(f"The rerun had {size(trial.withheld_bytes)} less than the kernel will, so more may fit.")
            notes.append(self._not_parked or "")
        return notes


def _describe_course(trial: MemoryTrial) -> str:
    """Say what the rerun included, and what it did not."""
    if trial.is_whole_cell:
        return "The rerun ran the whole cell."
    parts = {"the optimizer's step": trial.progress.first_update is not None}
    if trial.progress.steps:
        parts["evaluation"] = trial.progress.has_evaluated
    if trial.longest and trial.longest.row is not None:
        parts["the longest sample" if trial.longest.is_certain else "the longest of the samples that it read"] = True
    included = [name for name, was_included in parts.items() if was_included]
    missing = [name.removeprefix("the ") for name, was_included in parts.items() if not was_included]
    sentences = []
    if included:
        listed = " and ".join(filter(None, [", ".join(included[:-1]), included[-1]]))
        sentences.append(f"The rerun included {listed}.")
    if missing:
        sentences.append(f"It came to no {' and no '.join(missing)}.")
    if trial.longest is None:
        sentences.append("A later batch with longer samples would need more.")
    return " ".join(sentences)
