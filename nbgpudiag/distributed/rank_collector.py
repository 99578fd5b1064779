"""The collector for `torch.distributed`: its process may be a rank, the parent of forked ranks, or neither."""

from __future__ import annotations

import math
import multiprocessing
import os
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.process import BaseProcess
from time import perf_counter
from typing import Any

from nbgpudiag.distributed import collectives
from nbgpudiag.distributed.combine import combine, count_steps
from nbgpudiag.distributed.forked_rank import ForkedRank, MakeRecorder
from nbgpudiag.distributed.report_folder import ReportFolder
from nbgpudiag.distributed.stop_agreement import StopAgreement
from nbgpudiag.errors import describe_error
from nbgpudiag.measure.collectors.collector import Collector
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.record import ranks
from nbgpudiag.record.model import RankId, Record
from nbgpudiag.runtime.patches import Patches

EXIT_WAIT_S = 10.0  # for a stopped rank to exit: enough to shut its workers down, yet a hung one cannot hold the cell

_SPAWNED = (
    "Processes were spawned, not forked, so their training was not seen. Start ranks with "
    'start_method="fork", or with torchrun -m nbgpudiag.'
)


class RankCollector(Collector):
    """Fills `Record.member`. If ranks were forked, their records take the place of this process's own."""

    loss = "The ranks' figures are incomplete"

    def __init__(self, measurement: Measurement, make_recorder: MakeRecorder) -> None:
        """`make_recorder` is called in each forked child that becomes a rank."""
        super().__init__(measurement)
        options = measurement.options
        self._make_recorder = make_recorder
        self._pid = os.getpid()
        self._deadline = perf_counter() + (options.seconds or math.inf)
        self._agreement = StopAgreement(options.steps)
        self._patches = Patches()
        self._folder: ReportFolder | None = None
        self._rank_id: RankId | None = None

        # In the parent
        self._exit_codes: dict[int, int] = {}  # of the children that failed, by process id
        self._spawned = False
        self._launcher_unwound = False

        # In a forked child
        self._forked_rank: ForkedRank | None = None

    def prepare(self) -> None:
        collectives.on_group_change(self._patches, self._group_changed)
        collectives.protect_rendezvous(self._patches)
        self._patches.set(BaseProcess, "join", self._join_probe(BaseProcess.join))
        self._group_changed()
        self._folder = ReportFolder()

    def request_stop(self) -> None:
        self._agreement.request_stop()

    def stop(self) -> None:
        self._patches.undo()

    def finish(self) -> None:
        self._agreement.close()
        if self._folder:
            try:
                self._folder.read()
            finally:
                self._folder.remove()

    def after_fork(self) -> None:
        """The child keeps the patches, to notice if it becomes a rank."""
        self._patches.set(BaseProcess, "_bootstrap", self._bootstrap_probe(vars(BaseProcess)["_bootstrap"]))

    def contribute(self, record: Record) -> Record:
        if record.ranks:  # an interrupt made the recorder repeat this call
            return record
        if record.outcome != "running" and self._spawned and not count_steps(record).all:
            self.measurement.note(_SPAWNED)
        record = replace(record, member=self._rank_id)
        return combine(record, self._reports(), self._exit_codes)

    def _reports(self) -> dict[int, Record]:
        return self._folder.read() if self._folder else {}

    def _group_changed(self) -> None:
        try:
            rank_id = collectives.membership()
            if rank_id is None:
                return
            if os.getpid() != self._pid:
                self._become_forked_rank()
            elif self._rank_id is None:
                self._rank_id = rank_id
                self._time_collectives()
        except Exception as error:
            self.measurement.note(f"The ranks' waits were not measured ({describe_error(error)}).")

    def _time_collectives(self) -> None:
        probes = self.measurement.probes
        probes.always_detail = True
        collectives.CollectiveProbes(probes.factory).install()

    # In the parent

    def _join_probe(self, join: Callable[..., None]) -> Callable[..., None]:
        def probe(process: BaseProcess, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            join(process, *args, **kwargs)
            if os.getpid() != self._pid:
                return
            self._note_exit(process)
            if self._agreement.ranks_stopped and not self._launcher_unwound and process.pid in self._reports():
                self._unwind_launcher(join)

        return probe

    def _note_exit(self, process: BaseProcess) -> None:
        if getattr(process, "_start_method", None) in ("spawn", "forkserver"):
            self._spawned = True
        if process.pid and process.exitcode and len(self._exit_codes) < ranks.MAX_RANKS:
            self._exit_codes[process.pid] = process.exitcode

    def _unwind_launcher(self, join: Callable[..., None]) -> None:
        """A launcher would wait for results that stopped ranks never send, so the cell is ended too."""
        self._launcher_unwound = True
        reports = self._reports()
        for child in multiprocessing.active_children():
            if child.pid in reports:
                join(child, EXIT_WAIT_S)
        self.measurement.note("What the ranks had trained ended with them, unless they had saved it.")
        counter = self.measurement.counter
        counter.request_stop(f"Stopped after {self._agreement.last_step} steps, as asked.")
        counter.halt_if_due()

    # In a forked child

    def _become_forked_rank(self) -> None:
        if self._forked_rank or self._agreement.closed or not self._folder or Recorder.active():
            return
        self._patches.undo()
        self._forked_rank = ForkedRank(self._make_recorder, self._folder, self._agreement, self._deadline)
        self._forked_rank.start()

    def _bootstrap_probe(self, bootstrap: Callable[..., int]) -> Callable[..., int]:
        """A child of `multiprocessing` leaves by `os._exit`, so the end of its `run` is the last chance to report."""

        def probe(process: Any, *args: Any, **kwargs: Any) -> int:
            original_run = process.run

            def run() -> None:
                try:
                    original_run()
                except BaseException as error:
                    if not self._finish_forked_rank(error):
                        raise
                self._finish_forked_rank(None)

            process.run = run
            return bootstrap(process, *args, **kwargs)

        return probe

    def _finish_forked_rank(self, error: BaseException | None) -> bool:
        return self._forked_rank is not None and self._forked_rank.finish(error)
