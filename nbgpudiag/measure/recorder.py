"""One measurement from start to finish: starts the collectors, stops them whatever happens, and makes the record."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import FrameType, TracebackType
from typing import Any, ClassVar, NamedTuple

from nbgpudiag.errors import Error, describe_error
from nbgpudiag.measure.collectors import COLLECTORS
from nbgpudiag.measure.collectors.collector import Collector
from nbgpudiag.measure.failure import describe_failure
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.measure.recorder_options import RecorderOptions
from nbgpudiag.measure.steps.counter import OnStep
from nbgpudiag.measure.timing.clock import SYSTEM_CLOCK, Clock
from nbgpudiag.record.model import Record
from nbgpudiag.runtime.halt import Halt, settle
from nbgpudiag.version import __version__

_INCOMPLETE = "The report is incomplete"


class AlreadyProfiling(Error, RuntimeError):
    """One measurement was started inside another."""


class _Task(NamedTuple):
    loss: str  # how the note begins if it fails
    run: Callable[[], object]


class Recorder:
    """A context manager. Afterwards `record` holds the result, however the block ended."""

    _active: ClassVar[Recorder | None] = None

    def __init__(
        self,
        *,
        steps: int | None = None,
        seconds: float | None = None,
        sampler: str | None = None,
        on_step: OnStep | None = None,
        counts_operations: bool = True,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        """`on_step` is called as each step ends, and may raise `Halt` to end the block."""
        options = RecorderOptions(steps, seconds, "timer" if sampler is None else sampler, on_step, counts_operations)
        self.measurement = Measurement(options, clock, self._inspect)
        self.record = Record(0.0, "interrupted")
        self._pid = os.getpid()
        self._started_at = time.time()
        self._error: BaseException | None = None
        self._collectors = self._make_collectors()
        # Made now, since an interrupt during a call from `__exit__` would skip the whole clean-up.
        self._exit_tasks = self._make_exit_tasks()

    @classmethod
    def active(cls) -> Recorder | None:
        """The recorder whose block is running in this process, if any."""
        return Recorder._active

    def note(self, sentence: str) -> None:
        """Add a sentence to the record's notes."""
        self.measurement.note(sentence)

    def stop(self, reason: str) -> None:
        """From any thread: end the block at the next step's end."""
        self.measurement.counter.request_stop(reason)
        for collector in self._collectors:
            collector.request_stop()

    def snapshot(self) -> Record:
        """The run so far. From any thread, at a cost that does not grow with the run."""
        record = self._empty_record()
        for collector in self._collectors:
            record = collector.contribute(record)
        return record

    def __enter__(self) -> Recorder:
        if Recorder._active:
            raise AlreadyProfiling("nbgpudiag is already measuring this code, and measurements cannot be nested.")
        try:
            Recorder._active = self
            self._start()
            return self
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if os.getpid() != self._pid:  # a forked child is unwinding through its parent's block
            return False
        self._error = error
        tasks = self._exit_tasks
        interrupt = None
        while tasks:  # an interrupt must leave nothing behind, so the task that it hit is run again
            try:
                self.measurement.attempt(tasks[0].loss, tasks[0].run)
                del tasks[0]
            except BaseException as caught:
                interrupt = caught
        self._error = None  # its traceback holds the user's variables
        if interrupt is not None and error is None:
            raise interrupt
        return isinstance(error, Halt)

    def _make_collectors(self) -> list[Collector]:
        return [collector(self.measurement) for collector in COLLECTORS]

    def _start(self) -> None:
        attempt = self.measurement.attempt
        prepared = [collector for collector in self._collectors if attempt(collector.loss, collector.prepare)]
        attempt("Steps and phases are incomplete", self.measurement.bursts.begin)
        for collector in prepared:
            attempt(collector.loss, collector.start)

    def _inspect(self, subject: Any, frame: FrameType) -> None:
        thread_cpu = self.measurement.clock.thread_cpu
        began = thread_cpu()
        for collector in self._collectors:
            collector.inspect(subject, frame)
        self.measurement.inspecting_s += thread_cpu() - began

    def _make_exit_tasks(self) -> list[_Task]:
        collectors = self._collectors
        return [
            _Task("A trace function could not be removed", self._deactivate),
            *(_Task(collector.loss, collector.stop) for collector in collectors),
            _Task(_INCOMPLETE, self._stop_clock),
            *(_Task(collector.loss, collector.finish) for collector in collectors),
            _Task(_INCOMPLETE, self._begin_record),
            _Task(_INCOMPLETE, self._add_failure),
            *(_Task(collector.loss, partial(self._add_contribution, collector)) for collector in collectors),
            *(_Task(collector.loss, partial(self._add_conclusion, collector)) for collector in collectors),
            _Task(_INCOMPLETE, self._add_late_notes),
        ]

    def _deactivate(self) -> None:
        Recorder._active = None
        unwinding = settle()
        if self._error is None and isinstance(unwinding, Halt):  # the block's last statement swallowed it
            self._error = unwinding

    def _stop_clock(self) -> None:
        self.measurement.ended_at = self.measurement.clock.now()

    def _empty_record(self) -> Record:
        return Record(
            wall_s=self.measurement.wall_s,
            outcome="running",
            started_at=self._started_at,
            notes=self.measurement.notes,
            package_version=__version__,
        )

    def _begin_record(self) -> None:
        error = self._error
        record = self._empty_record()
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.record = replace(record, outcome="finished")
        elif isinstance(error, Halt):
            self.record = replace(record, outcome="stopped", error=self.measurement.counter.stop_reason)
        elif isinstance(error, KeyboardInterrupt):
            self.record = replace(record, outcome="interrupted")
        else:
            self.record = replace(record, outcome="failed", error=describe_error(error))

    def _add_failure(self) -> None:
        if self._error is not None and self.record.outcome == "failed":
            self.record = replace(self.record, failure=describe_failure(self._error))

    def _add_contribution(self, collector: Collector) -> None:
        self.record = collector.contribute(self.record)

    def _add_conclusion(self, collector: Collector) -> None:
        error = self._error if self.record.outcome == "failed" else None
        self.record = collector.conclude(self.record, error)

    def _add_late_notes(self) -> None:
        notes = dict.fromkeys((*self.record.notes, *self.measurement.notes))
        self.record = replace(self.record, notes=tuple(notes))


def _go_silent_in_child() -> None:
    settle()
    recorder = Recorder._active
    if recorder is None:
        return
    Recorder._active = None
    for collector in recorder._collectors:
        collector.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_go_silent_in_child)
