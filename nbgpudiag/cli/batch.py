"""Measuring one process of a batch job, and saving and printing its report."""

from __future__ import annotations

import os
import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nbgpudiag.cli import launcher, terminal
from nbgpudiag.cli.destination import RankFolder, prepare_destination
from nbgpudiag.cli.reruns import Reruns
from nbgpudiag.errors import describe_error
from nbgpudiag.present.live_warnings import MemoryWarner
from nbgpudiag.reading import merge_folder
from nbgpudiag.record import storage
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report
from nbgpudiag.run import Run
from nbgpudiag.version import __version__

if TYPE_CHECKING:
    from nbgpudiag.distributed.autosave import Autosave

_SAVE_EVERY_S = 30.0  # so that SIGKILL, as when memory runs out, also leaves something
# How long the printing rank waits for the others' last records. Slurm and torchrun send SIGKILL 30 s after SIGTERM.
_WAIT_FOR_RANKS_S = 10.0
_WAIT_AFTER_ERROR_S = 3.0  # shorter, since the others may be waiting for this rank in a collective
_POLL_S = 0.1  # each poll reads a file for every rank that is still running


class BatchJob:
    """The measurement of this process. Raises OSError at once if the report could not be saved at `save`."""

    def __init__(
        self, save: str | None, steps: int | None = None, seconds: float | None = None, reruns: Reruns | None = None
    ) -> None:
        self._steps = steps
        self._seconds = seconds
        self._reruns = reruns
        self._run: Run | None = None
        self._rank = launcher.launched_as()
        self._pid = os.getpid()
        self._started_at = time.time()
        self._destination = prepare_destination(save, self._rank)
        self._autosave: Autosave | None = None
        self._warner: MemoryWarner | None = None
        self._reason_unmeasured = "The script did not import PyTorch, so nothing was measured."
        if self._destination.folder:
            # Otherwise an earlier job's file could pass for this rank's.
            self._deliver(Record(wall_s=0.0, outcome="running", package_version=__version__))

    def start(self) -> None:
        """Begin measuring. Call it once PyTorch has been imported. It does nothing in a forked child."""
        if self._in_forked_child():
            return
        try:
            from nbgpudiag.distributed.autosave import Autosave
            from nbgpudiag.distributed.distributed_recorder import DistributedRecorder

            if self._reruns:
                self._reruns.begin()
            recorder = DistributedRecorder(steps=self._steps, seconds=self._seconds)
            self._autosave = Autosave(recorder, self._deliver, _SAVE_EVERY_S)
            self._warner = MemoryWarner(recorder.snapshot, partial(terminal.write, descriptor=terminal.STDERR))
            self._warner.start()
            self._autosave.start()
        except Exception as error:
            self._reason_unmeasured = f"Measuring could not start ({describe_error(error)})."

    def finish(self, error: BaseException | None) -> bool:
        """Deliver the last record. Returns whether `error`, which ended the script, came from a limit of ours."""
        if self._warner:
            self._warner.stop()
        if self._autosave:
            return self._autosave.finish(error)
        if not self._in_forked_child():
            self._deliver(self._unmeasured_record(error))
        return False

    def rerun(self) -> None:
        """Carry out the what-ifs, if any were asked for. Call it after `finish`."""
        if self._reruns and self._run and self._autosave and not self._in_forked_child():
            self._reruns.carry_out(self._run, partial(self._save, self._run))

    def _in_forked_child(self) -> bool:
        return os.getpid() != self._pid

    def _unmeasured_record(self, error: BaseException | None) -> Record:
        record = Record(
            wall_s=time.time() - self._started_at,
            outcome="finished",
            notes=(self._reason_unmeasured,),
            package_version=__version__,
        )
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        if error is None or is_clean_exit:
            return record
        return replace(record, outcome="failed", error=describe_error(error))

    def _deliver(self, record: Record) -> None:
        """Save an interim record, or save and print the last one. No file that the script wrote is replaced."""
        if self._rank and not record.ranks:
            record = replace(record, member=self._rank)
        file = self._destination.file
        if record.outcome != "running":
            self._deliver_last(Run(record))
        elif file:
            storage.save(Report(record, ()), storage.check_replaceable(file), durable=False)

    def _deliver_last(self, run: Run) -> None:
        """Save and print the run. Failures are only printed, since they must not change the job's exit status."""
        self._run = run
        destination = self._destination
        if not self._save(run):
            # The printing rank cannot read this run, so this process prints it alone.
            destination = replace(destination, folder=None, prints=True)
        if not destination.prints:
            return
        try:
            from nbgpudiag.present import text

            if destination.folder:
                run = self._collect_ranks(destination.folder, run.record)
            terminal.write(f"\n{text.render(run.report)}", terminal.STDOUT)
        except Exception as error:
            terminal.write(f"nbgpudiag: the report could not be written ({describe_error(error)}).", terminal.STDERR)

    def _save(self, run: Run) -> bool:
        """Save the run, if it has a file. Returns false if that failed."""
        try:
            if self._destination.file:
                run.save(storage.check_replaceable(self._destination.file))
        except Exception as error:
            terminal.write(f"nbgpudiag: the report was not saved: {error}", terminal.STDERR)
            return False
        return True

    def _collect_ranks(self, folder: RankFolder, own_record: Record) -> Run:
        """Wait a little for the other ranks to end, and return the run of all of them."""
        wait_s = _WAIT_FOR_RANKS_S if own_record.outcome == "finished" else _WAIT_AFTER_ERROR_S
        self._wait_for_ranks(folder, wait_s)
        run = Run(merge_folder(folder.path, ended=False))
        if folder.is_temporary:
            shutil.rmtree(folder.path, ignore_errors=True)
        return run

    def _wait_for_ranks(self, folder: RankFolder, wait_s: float) -> None:
        deadline = time.monotonic() + wait_s
        pending = [folder.file_of(rank) for rank in folder.ranks]
        while True:
            pending = [file for file in pending if not self._holds_last_record(file)]
            if not pending or time.monotonic() >= deadline:
                return
            time.sleep(_POLL_S)

    def _holds_last_record(self, file: Path) -> bool:
        """Return whether a rank's file is from this job, and was saved at the rank's end."""
        try:
            record = storage.read(file, steps=False).record
        except (OSError, ValueError):
            return False
        ended_at = (record.started_at or self._started_at) + record.wall_s
        return record.outcome != "running" and ended_at > self._started_at
