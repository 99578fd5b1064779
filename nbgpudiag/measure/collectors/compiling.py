"""What `torch.compile` does during the run."""

from __future__ import annotations

import sys
from dataclasses import replace
from threading import Lock, get_ident
from types import FrameType
from typing import Any

from nbgpudiag.measure.collectors.collector import Collector
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.measure.model import dynamo
from nbgpudiag.measure.model.compile_totals import CompileTotals
from nbgpudiag.measure.steps.module_call import gate
from nbgpudiag.record.model import Location, Record
from nbgpudiag.runtime import user_code
from nbgpudiag.runtime.guard import guarded


class CompileCollector(Collector):
    """Fills `Record.compiling`, and has each step that compiles counted as warm-up."""

    loss = "Compiling was not measured"

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(measurement)
        self._log: dynamo.DynamoLog | None = None
        self._totals = CompileTotals()
        self._reading = Lock()
        self._callback = dynamo.EndCallback(guarded(self._after_compile, self._on_error))
        # A compiled function hides its modules, so its step opens only after the compile, at the backward pass.
        self._next_step_warms_up = False
        # A newer Dynamo logs a compile only after its callback, so these wait for the next reading.
        self._step = 0
        self._called_at: Location | None = None

    def start(self) -> None:
        self._log = dynamo.DynamoLog()
        self._callback.install()

    def inspect(self, subject: Any, frame: FrameType) -> None:
        self._callback.install()  # the cell may have loaded Dynamo since
        counter = self.measurement.counter
        if self._next_step_warms_up and counter.steps == self._step:  # the step after a warm-up is always inspected
            self._next_step_warms_up = False
            counter.warms_up = True

    def stop(self) -> None:
        self._callback.remove()

    def after_fork(self) -> None:
        self.stop()

    def contribute(self, record: Record) -> Record:
        if not self._log:
            return record
        self._read_log()
        return replace(record, compiling=self._totals.result(self._log.graph_breaks(), self._log.limit_reached()))

    def _after_compile(self, *_: object) -> None:
        dispatcher = self.measurement.dispatcher
        if get_ident() != dispatcher.thread or not dispatcher.armed:  # a backward pass is compiled on its own thread
            return
        if not self._callback.follows_log_entry:
            self._read_log()
        was_open = gate.open
        dispatcher.fast_path.exit()  # only the full path gives a step its own stage
        gate.open = was_open
        counter = self.measurement.counter
        counter.warms_up = dispatcher.boundaries.step is not None
        self._next_step_warms_up = counter.warms_up and self._is_between_steps()
        self._step = counter.steps + 1 if self._next_step_warms_up else counter.steps
        self._called_at = user_code.locate(sys._getframe())
        if self._callback.follows_log_entry:
            self._read_log()

    def _is_between_steps(self) -> bool:
        boundaries = self.measurement.dispatcher.boundaries
        if boundaries.step is None or boundaries.ends_at is None:
            return False
        after_backward = boundaries.step.training  # no hook sees an update that is made by hand, or compiled
        return after_backward or bool(boundaries.fetched_from) or boundaries.is_complete()

    def _read_log(self) -> None:
        with self._reading:
            for attempt in self._log.new_compiles() if self._log else ():
                self._totals.add(attempt, self._step, self._called_at)

    def _on_error(self, error: Exception) -> None:
        self._log = None
        self.note_failure(error)
