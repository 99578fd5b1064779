"""A rank that was forked from a measured process: it measures itself, and reports to its parent."""

from __future__ import annotations

import atexit
from collections.abc import Callable
from time import perf_counter

from nbgpudiag.distributed.autosave import Autosave
from nbgpudiag.distributed.report_folder import ReportFolder
from nbgpudiag.distributed.stop_agreement import StopAgreement
from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.measure.steps.counter import OnStep
from nbgpudiag.record.model import Record

REPORT_EVERY_S = 1.0  # about as often as the panel is redrawn

MakeRecorder = Callable[[OnStep], Recorder]


class ForkedRank:
    """Lives in the child. `deadline` is when the run's time is up, by `perf_counter`."""

    def __init__(
        self, make_recorder: MakeRecorder, folder: ReportFolder, agreement: StopAgreement, deadline: float
    ) -> None:
        folder.create()
        self._folder = folder
        self._agreement = agreement
        self._deadline = deadline
        self._training_steps = 0
        self._evaluation_steps = 0
        self._recorder = make_recorder(self._step_ended)
        self._autosave = Autosave(self._recorder, self._report, REPORT_EVERY_S)

    def start(self) -> None:
        """Measure the rest of this process's life."""
        self._autosave.start()
        self._report(self._recorder.snapshot())
        atexit.register(self.finish, None)

    def finish(self, error: BaseException | None) -> bool:
        """Send the last record. Returns whether `error` was only the recorder's way of stopping the loop."""
        if isinstance(error, SystemExit) and error.code and error.__context__:
            error = error.__context__  # PyTorch's launcher turns a rank's error into an exit status
        return self._autosave.finish(error)

    def _report(self, record: Record) -> None:
        if not self._agreement.closed:
            self._folder.write(record)

    def _step_ended(self, training: bool, _samples: int) -> None:
        if training:
            self._training_steps += 1
        else:
            self._evaluation_steps += 1
        # One rank may evaluate while the others do not, so training steps are what they have in common.
        step = self._training_steps or self._evaluation_steps
        if self._agreement.must_stop_after(step, out_of_time=perf_counter() > self._deadline):
            self._recorder.stop("Stopped, as asked.")
