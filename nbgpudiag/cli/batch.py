"""A batch job's report: where each process saves it, and which one prints it."""

from __future__ import annotations

import errno
import os
import shutil
import socket
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nbgpudiag.errors import describe_error
from nbgpudiag.reading import merge_folder
from nbgpudiag.record import storage
from nbgpudiag.record.model import RankId, Record
from nbgpudiag.record.results import Report
from nbgpudiag.run import Run

if TYPE_CHECKING:
    from nbgpudiag.distributed.autosave import Autosave

SAVE_EVERY_S = 30.0  # so that SIGKILL, as when memory runs out, also leaves something
# How long the printing rank waits for the others' last records. After an error they may be waiting for it.
WAIT_S, WAIT_AFTER_ERROR_S = 10.0, 3.0


def launched_as() -> RankId | None:
    """This process's place, if torchrun started it, or srun started several."""
    environment = os.environ
    names = [environment.get(variable) for variable in ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID")]
    job = "/".join(name for name in names if name and name != "none") or None
    for rank, count in ("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"):
        with suppress(KeyError, ValueError):
            if int(environment[count]) > 1 or (rank == "RANK" and "TORCHELASTIC_RUN_ID" in environment):
                return RankId(int(environment[rank]), int(environment[count]), socket.gethostname(), job)
    return None


class Job:
    """Raises OSError at once if the report could not be saved at `save`."""

    def __init__(self, save: str | None) -> None:
        self._member, self._pid, self._began = launched_as(), os.getpid(), time.time()
        self._unattended: Autosave | None = None
        self._notes: list[str] = []
        self._folder: Path | None = None
        self._temporary = not save
        self._path = Path(save).expanduser().absolute() if save else None
        self._prints = not self._member or self._member.rank == 0
        self._awaited = range(self._member.world_size if self._member else 0)
        if member := self._member:
            self._folder = self._path or self._folder_of_node(member)
            self._prints = self._prints or not self._folder
        if member and self._folder:
            if self._folder.is_file():
                raise NotADirectoryError(errno.ENOTDIR, "With several ranks, --save takes a folder", save)
            self._folder.mkdir(0o777 if save else 0o700, parents=True, exist_ok=True)
            self._path = self._folder / f"rank-{member.rank}.json"
        if self._path:
            storage.check_replaceable(self._path)
        if self._folder:
            self._deliver(Record(0.0, "running"))  # or an earlier job's file could pass for this rank's

    def _folder_of_node(self, member: RankId) -> Path | None:
        """With nothing to save, the ranks of one torchrun still pool their records, and the first prints them."""
        with suppress(KeyError, ValueError, OSError, AttributeError):
            first = member.rank - int(os.environ["LOCAL_RANK"])
            awaited = range(first, first + int(os.environ["LOCAL_WORLD_SIZE"]))
            folder = Path(tempfile.gettempdir(), f"nbgpudiag-{os.getuid()}-{os.getppid()}")
            folder.mkdir(0o700, exist_ok=True)
            if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
                self._prints, self._awaited = member.rank == first, awaited
                return folder
        return None

    def start(self) -> None:
        """Once PyTorch has been imported, unless that is by a forked child."""
        if os.getpid() != self._pid:
            return
        try:
            from nbgpudiag.distributed.autosave import Autosave
            from nbgpudiag.distributed.recorder import DistributedRecorder

            self._unattended = Autosave(DistributedRecorder(), self._deliver, SAVE_EVERY_S)
            self._unattended.start()
        except Exception as error:
            self._notes.append(f"Measuring could not start ({type(error).__name__}: {error}).")

    def finish(self, error: BaseException | None) -> None:
        if self._unattended:
            self._unattended.finish(error)
        elif os.getpid() == self._pid:
            failed = error is not None and (not isinstance(error, SystemExit) or bool(error.code))
            notes = self._notes or ["The script did not import PyTorch, so nothing was measured."]
            cause = describe_error(error) if error is not None and failed else None
            self._deliver(Record(time.time() - self._began, "failed" if failed else "finished", cause, notes=(*notes,)))

    def _deliver(self, record: Record) -> None:
        """Nothing that fails here may change the job's exit status, or replace a file that the script wrote."""
        if self._member and not record.ranks:
            record = replace(record, member=self._member)
        if record.outcome == "running":
            if self._path:
                storage.save(Report(record, ()), storage.check_replaceable(self._path), durable=False)
            return
        run = Run(record)
        try:
            if self._path:
                run.save(storage.check_replaceable(self._path))
        except Exception as error:
            _say(f"nbgpudiag: the report was not saved: {error}", 2)
            self._prints, self._folder = True, None
        try:
            if self._prints:
                self._print(run)
        except Exception as error:
            _say(f"nbgpudiag: the report could not be written ({type(error).__name__}: {error}).", 2)

    def _print(self, run: Run) -> None:
        from nbgpudiag.present import text

        if self._folder:
            self._await_ranks(self._folder, WAIT_S if run.record.outcome == "finished" else WAIT_AFTER_ERROR_S)
            run = Run(merge_folder(self._folder, ended=False))
            if self._temporary:
                shutil.rmtree(self._folder, ignore_errors=True)
        _say(f"\n{text.render(run.report)}", 1)

    def _await_ranks(self, folder: Path, wait_s: float) -> None:
        def has_ended(rank: int) -> bool:
            with suppress(OSError, ValueError):
                record = storage.read(folder / f"rank-{rank}.json", steps=False).record
                return record.outcome != "running" and (record.started_at or self._began) + record.wall_s > self._began
            return False

        deadline, waiting = time.monotonic() + wait_s, list(self._awaited)
        while (waiting := [rank for rank in waiting if not has_ended(rank)]) and time.monotonic() < deadline:
            time.sleep(0.1)


def _say(text: str, descriptor: int) -> None:
    """Straight to the descriptor: the script may have replaced or closed `sys.stdout`, or be in a write to it."""
    for stream in sys.stdout, sys.__stdout__, sys.stderr:
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    with suppress(OSError), open(descriptor, "w", errors="replace", closefd=False) as output:
        print(text, file=output)
