"""Ranks that are forked from a measured process: each measures itself, and leaves its record in a private folder.

The folder is made by the first rank, so a run with no ranks writes nothing.
"""

from __future__ import annotations

import atexit
import mmap
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from nbgpudiag.distributed import collectives
from nbgpudiag.distributed.autosave import Autosave
from nbgpudiag.record import ranks, storage
from nbgpudiag.record.model import Rank, RankId, Record, Span
from nbgpudiag.record.results import Report
from nbgpudiag.runtime.patches import Patches

if TYPE_CHECKING:
    from nbgpudiag.measure.recorder import Recorder

REPORT_EVERY_S = 1.0
LEAVING_S = 10.0  # how long stopped ranks are given to exit
# Whole numbers in memory that the ranks share with their parent.
_ASKED_TO_STOP, _FURTHEST_STEP, _LAST_STEP, _STOPPED, _CLOSED = range(5)


class ForkedRanks:
    """One recorder's view of `torch.distributed`: as a rank itself, as the parent of ranks, or as neither."""

    def __init__(self, recorder: Recorder, on_joining: Callable[[], None], steps: int | None, seconds: float) -> None:
        self._recorder, self._on_joining = recorder, on_joining
        self._pid, self._deadline = os.getpid(), perf_counter() + seconds
        self._patches = Patches()
        self._member: RankId | None = None
        self._shared = memoryview(mmap.mmap(-1, 64)).cast("q")
        self._shared[_LAST_STEP] = min(steps or 0, sys.maxsize)
        self._folder: Path | None = None
        self._reports: dict[int, tuple[int, Record]] = {}  # by process id, with the time of writing
        self._exit_codes: dict[int | None, int | None] = {}
        self._spawned = False
        self._own: Autosave | None = None  # in a forked rank
        self._steps = {True: 0, False: 0}

    def install(self) -> None:
        collectives.on_group_change(self._patches, self._group_changed)
        self._patches.set(BaseProcess, "join", self._watching_exits(BaseProcess.join))
        self._group_changed()
        self._folder = Path(tempfile.gettempdir(), f"nbgpudiag-ranks-{os.urandom(12).hex()}")

    def remove(self, forked: bool) -> None:
        """A forked child keeps listening, in case it becomes a rank."""
        if forked:
            self._patches.set(BaseProcess, "_bootstrap", self._watching_run(vars(BaseProcess)["_bootstrap"]))
        else:
            self._patches.undo()

    def ask_to_stop(self) -> None:
        self._shared[_ASKED_TO_STOP] = 1

    def _group_changed(self) -> None:
        try:
            if not (member := collectives.membership()):
                return
            if os.getpid() != self._pid:
                self._become_rank()
            elif not self._member:
                self._member = member
                self._on_joining()
        except Exception as error:
            self._recorder.note(f"The ranks' waits were not measured ({type(error).__name__}: {error}).")

    # In the parent

    def _watching_exits(self, join: Callable[..., None]) -> Callable[..., None]:
        def watched(process: BaseProcess, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            join(process, *args, **kwargs)
            if os.getpid() != self._pid:
                return
            self._spawned |= getattr(process, "_start_method", None) in ("spawn", "forkserver")
            if process.exitcode and len(self._exit_codes) < ranks.MAX_RANKS:
                self._exit_codes[process.pid] = process.exitcode
            if self._shared[_STOPPED] == 1 and process.pid in self._read():
                # The launcher would wait for results that stopped ranks never send, so it is unwound too.
                self._shared[_STOPPED] = 2
                for child in multiprocessing.active_children():
                    if child.pid in self._reports:
                        join(child, LEAVING_S)
                self._recorder.note("What the ranks had trained ended with them, unless they had saved it.")
                self._recorder.stop(f"Stopped after {self._shared[_LAST_STEP]} steps, as asked.")
                self._recorder.may_halt()

        return watched

    def add_to(self, record: Record, *, ended: bool = False) -> Record:
        """`record` is this process's own. If it has forked ranks, theirs take its place."""
        record = replace(record, member=self._member)
        reports = self._read()
        # Lightning forks again for each of fit and test, so the launch with the most steps is the one shown.
        by_rank = {
            member.rank: (pid, member, report)
            for pid, report in sorted([*reports.items(), (self._pid, record)], key=lambda item: _extent(item[1]))
            if (member := report.member)
        }
        if not reports or not by_rank:
            return record
        summaries = [self._summarize(*by_rank[rank], ended) for rank in sorted(by_rank)]
        merged = ranks.merge(summaries, max(m.world_size for _, m, _ in by_rank.values()), lambda n: by_rank[n][2])
        notes = [*merged.notes, *record.notes]
        if len(reports) > len(by_rank):
            notes.append("Ranks were started more than once; those that trained longest are shown.")
        if not self._member and any(span.stage == "training" for span in record.spans):
            notes.append("The cell's own process also trained, and its steps are not shown.")
        ending = merged if merged.outcome == "failed" and record.outcome in ("finished", "failed") else record
        merged = replace(merged, outcome=ending.outcome, error=ending.error, notes=tuple(dict.fromkeys(notes)))
        return _on_clock_of(record, merged)

    def finish(self, record: Record) -> Record:
        """The final record. Ranks that outlive this stop reporting."""
        self._shared[_CLOSED] = 1
        if self._spawned and not any(_extent(record)):
            self._recorder.note(
                "Processes were spawned, not forked, so their training was not seen. Start ranks with "
                'start_method="fork", or with torchrun -m nbgpudiag.'
            )
        try:
            return record if record.ranks else self.add_to(record, ended=True)
        finally:
            self._remove_folder()

    def _remove_folder(self) -> None:
        """A rank that outlives the run may be writing. Once the folder is renamed, it can add nothing there."""
        if self._folder:
            with suppress(OSError):
                closed = self._folder.rename(self._folder.with_suffix(".closed"))
                shutil.rmtree(closed, ignore_errors=True)

    def _summarize(self, pid: int, member: RankId, record: Record, ended: bool) -> Rank:
        code = self._exit_codes.get(pid)
        rank = ranks.summarize(member, record, ended=ended or code is not None)
        if rank.outcome != "lost":
            return rank
        if code is None and any(child.pid == pid for child in multiprocessing.active_children()):
            return replace(rank, outcome="interrupted", error="It was still running when the measurement ended.")
        with suppress(ValueError):
            cause = code and (f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit status {code}")
            rank = replace(rank, error=cause or None)
        return rank

    def _read(self) -> dict[int, Record]:
        for path in self._folder.glob("[0-9]*.json") if self._folder and self._folder.is_dir() else ():
            with suppress(OSError, ValueError):
                pid, written = int(path.stem), path.stat().st_mtime_ns + path.stat().st_ino
                if self._reports.get(pid, (None,))[0] != written:
                    self._reports[pid] = written, storage.read(path).record
        return {pid: record for pid, (_, record) in self._reports.copy().items()}

    # In a forked child

    def _become_rank(self) -> None:
        if self._own or self._shared[_CLOSED] or not self._folder or self._recorder.active():
            return
        self._patches.undo()
        self._folder.mkdir(0o700, exist_ok=True)
        self._own = Autosave(type(self._recorder)(on_step=self._step_ended), self._write, REPORT_EVERY_S)
        self._own.start()
        self._write(self._own.recorder.snapshot())
        atexit.register(self._leave, None)

    def _write(self, record: Record) -> None:
        if self._folder and not self._shared[_CLOSED]:
            with suppress(OSError):  # the parent will say that this rank did not report
                storage.save(Report(record, ()), self._folder / f"{os.getpid()}.json", durable=False)

    def _step_ended(self, training: bool, _: int) -> None:
        """All ranks must stop after the same step, or some would wait for ever. So they agree on one still ahead."""
        shared = self._shared
        self._steps[training] += 1
        done = self._steps[True] or self._steps[False]
        shared[_FURTHEST_STEP] = furthest = max(done, shared[_FURTHEST_STEP])
        if shared[_CLOSED] and not shared[_STOPPED]:
            return
        if (shared[_ASKED_TO_STOP] or perf_counter() > self._deadline) and not 0 < shared[_LAST_STEP] <= furthest + 3:
            shared[_LAST_STEP] = furthest + 2
        if 0 < shared[_LAST_STEP] <= done and self._own:
            shared[_STOPPED] = shared[_STOPPED] or 1
            self._own.recorder.stop("Stopped, as asked.")

    def _watching_run(self, bootstrap: Callable[..., int]) -> Callable[..., int]:
        """A child of `multiprocessing` leaves by `os._exit`, so this is the last chance to report."""

        def watched(process: Any, *args: Any, **kwargs: Any) -> int:
            def run(original: Callable[[], None] = process.run) -> None:
                try:
                    original()
                except BaseException as error:
                    if not self._leave(error):
                        raise
                self._leave(None)

            process.run = run
            return bootstrap(process, *args, **kwargs)

        return watched

    def _leave(self, error: BaseException | None) -> bool:
        if isinstance(error, SystemExit) and error.code and error.__context__:  # torch's launcher turns errors to these
            error = error.__context__
        return self._own is not None and self._own.finish(error)


def _extent(record: Record) -> tuple[int, int]:
    return sum(s.steps for s in record.spans if s.stage == "training"), sum(s.steps for s in record.spans)


def _on_clock_of(parent: Record, rank: Record) -> Record:
    """The rank's record with the parent's start and length. The time before and after it lies outside the loop."""
    wall_s = max(parent.wall_s, rank.wall_s)
    lead_s = min(wall_s - rank.wall_s, max(0.0, (rank.started_at or 0.0) - (parent.started_at or 0.0)))
    spans = [Span("outside", 0.0, lead_s), *(replace(span, start_s=span.start_s + lead_s) for span in rank.spans)]
    if parent.outcome != "running":
        end_s = sum(span.seconds for span in spans)
        spans.append(Span("outside", end_s, max(0.0, wall_s - end_s)))
    return replace(
        rank,
        wall_s=wall_s,
        started_at=parent.started_at,
        spans=tuple(
            replace(s, sampled=s.sampled or {"other": s.seconds}) if s.stage == "outside" else s for s in spans
        ),
        readings=tuple(replace(reading, time_s=reading.time_s + lead_s) for reading in rank.readings),
        samples=tuple(replace(sample, mean_time_s=sample.mean_time_s + lead_s) for sample in rank.samples),
        gpu_utilization=rank.gpu_utilization and rank.gpu_utilization * rank.wall_s / wall_s,
    )
