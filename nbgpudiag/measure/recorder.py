"""One measurement from start to finish: sets every source up, takes it down whatever happens, and makes the record."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from types import FrameType, TracebackType
from typing import Any

import torch

from nbgpudiag.distributed.forked_ranks import ForkedRanks
from nbgpudiag.errors import describe_error
from nbgpudiag.measure import machine
from nbgpudiag.measure.data import thread_time
from nbgpudiag.measure.data.loaders import LoaderTracker
from nbgpudiag.measure.gpu import utilization
from nbgpudiag.measure.gpu.monitor import GpuMonitor
from nbgpudiag.measure.hooks.probes import Probes
from nbgpudiag.measure.hooks.stop_fallback import StopFallback
from nbgpudiag.measure.model.inspector import ModelInspector
from nbgpudiag.measure.sampling.data_files import FileFinder
from nbgpudiag.measure.sampling.lines import LineProfiler
from nbgpudiag.measure.steps.counter import StepCounter
from nbgpudiag.measure.steps.dispatch import Dispatcher
from nbgpudiag.measure.timing import cuda_events
from nbgpudiag.measure.timing.bursts import Bursts
from nbgpudiag.measure.timing.phase_tracker import OTHER, PhaseTracker
from nbgpudiag.record.model import Machine, Outcome, Record, Span, Storage
from nbgpudiag.record.totals import whole
from nbgpudiag.runtime import cuda, guard, user_code
from nbgpudiag.runtime.halt import Halt, settle

__all__ = ["AlreadyProfiling", "Halt", "Recorder"]
CRUISED_STEP_S, FULL_STEP_S = 10e-6, 100e-6  # what the probes cost, on the machine of the overhead benchmark


class AlreadyProfiling(RuntimeError):
    pass


class Recorder:
    """A context manager. Afterwards `record` holds the result, however the block ended."""

    _active: Recorder | None = None

    def __init__(
        self,
        *,
        steps: int | None = None,
        seconds: float | None = None,
        sampler: str | None = None,
        on_step: Callable[[bool, int], None] | None = None,
    ) -> None:
        if steps is not None and (not isinstance(steps, int) or steps < 1):
            raise ValueError(f"steps must be a whole number of at least 1, not {steps!r}")
        if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
            raise ValueError(f"seconds must be a number above 0, not {seconds!r}")
        if sampler not in (None, "timer", "thread"):
            raise ValueError(f'sampler must be "timer" or "thread", not {sampler!r}')
        self._sampler = sampler or "timer"
        self._notes: dict[str, None] = {}
        self._cuda_seen = False
        self._machine, self._started_at, self._pid = Machine(), time.time(), os.getpid()
        self._storage: Storage | None = None
        self._limits: tuple[float | None, float | None] = None, None
        self._ended_at: float | None = None
        self._error: BaseException | None = None
        self._done = threading.Event()
        self.record = Record(0.0, "interrupted")

        self.clock, self._files, self._program = PhaseTracker(), FileFinder(), ModelInspector()
        self._origin = self.clock.since
        self._bursts = Bursts(self.clock, self._between_steps, lambda wanted: self._probes.detail(wanted))
        self._lines = LineProfiler(self.clock, self._files, self.note)
        self._loaders = LoaderTracker(self._files, self._origin, self._sampler == "timer", self.note)
        self._lines.has_loader = self._loaders.any_seen
        self._monitor = GpuMonitor(self._origin, lambda: self._loaders.worker_cpu_s, self.note)
        self._course = StepCounter(self._bursts, self._lines, steps, seconds, on_step)
        self._loop = Dispatcher(self.clock, self._loaders, self._course, self._inspect, self._probe_failed)
        self._probes = Probes(self._loop, self._probe_failed)
        self._limit_keeper = StopFallback(self._course)
        self._team = ForkedRanks(self, self._probes.install_for_ranks, steps, seconds or math.inf)
        self._watcher = threading.Thread(target=self._watch, name="nbgpudiag-watch", daemon=True)

    @classmethod
    def active(cls) -> Recorder | None:
        return cls._active

    def note(self, sentence: str) -> None:
        self._notes[sentence] = None

    def stop(self, reason: str) -> None:
        """From any thread: end the block at the next step's end."""
        self._course.stop_reason = self._course.stop_reason or reason
        self._team.ask_to_stop()

    # Start and finish

    def __enter__(self) -> Recorder:
        if Recorder._active:
            raise AlreadyProfiling("nbgpudiag is already measuring this code, and measurements cannot be nested.")
        try:
            Recorder._active = self
            self._attempt("The job's limits are unknown", self._look_at_machine)
            self._attempt("Steps and phases were not measured", self._start)
            return self
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def _look_at_machine(self) -> None:
        self._cgroup = machine.Cgroup()
        self._machine = machine.describe(self._cgroup)
        self._task = f"self/task/{threading.get_native_id()}"
        self._limits = self._read_limits()
        if self._limits[1] is None:
            self.note("This system does not report time spent waiting for a core, which may pass for waiting on files.")

    def _read_limits(self) -> tuple[float | None, float | None]:
        scheduled = thread_time.scheduled(self._task)
        return self._cgroup.throttled_s(), scheduled and scheduled[1]

    def _start(self) -> None:
        user_code.forget_sources()
        self._probes.install()
        self._attempt("GPU time was not measured", self._find_card)
        self._attempt("Ranks were not measured", self._team.install)
        self._bursts.begin()
        self._origin = self._monitor.origin = self._lines.sampler.origin = self.clock.since
        self._loop.armed = True
        self._monitor.thread.start()
        self._lines.start(self._sampler)
        self._watcher.start()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if os.getpid() != self._pid:  # a forked child is unwinding through its parent's block
            return False
        self._error = error
        tasks: list[tuple[str, Callable[[], object]]] = [
            ("A trace function could not be removed", self._settle),
            ("A probe could not be removed", self._disarm),
            ("The GPU could not be waited for", self._drain),
            ("A thread could not be stopped", self._stop_threads),
            ("The last steps are missing", self._close_books),
            ("The workers' last samples are missing", self._loaders.read_inbox),
            ("The report is incomplete", lambda: self._make_record(self._error)),
            ("The ranks' reports are missing", self._add_ranks),
            ("A socket could not be closed", self._loaders.close),
        ]
        interrupt = None
        while tasks:  # an interrupt must leave nothing behind, so its task is done again
            try:
                self._attempt(*tasks[0])
                del tasks[0]
            except BaseException as caught:
                interrupt = caught
        self.record = replace(self.record, notes=tuple(self._notes))
        self._error = None  # its traceback holds the user's variables
        if interrupt is not None and error is None:
            raise interrupt
        return isinstance(error, Halt)

    def _settle(self) -> None:
        unwinding = settle()
        if self._error is None and isinstance(unwinding, Halt):  # swallowed by the block's last statement
            self._error = unwinding

    def _attempt(self, loss: str, task: Callable[[], object]) -> None:
        try:
            task()
        except Exception as error:
            if guard.from_signal_handler(error):
                raise
            self.note(f"{loss} ({describe_error(error)}).")

    def _disarm(self, forked: bool = False) -> None:
        Recorder._active = None
        self._team.remove(forked)
        if not forked:
            self._attempt("The last steps are missing", self._loop.cruise.land)
        self._probes.remove()
        self._limit_keeper.remove()
        self._lines.sampler.resting = True
        self._lines.sampler.ticker.stop(forked)
        if self._loop.tracker:
            self._loop.tracker.finish()

    def _drain(self) -> None:
        try:
            self.clock.enter(OTHER)
            self._monitor.used = cuda.used_devices() or self._monitor.used
            for index in self._monitor.used:
                torch.cuda.synchronize(index)
        finally:
            self._ended_at = perf_counter()

    def _stop_threads(self) -> None:
        self._done.set()
        if self._watcher.is_alive():
            self._watcher.join()
        self._monitor.stop()

    def _close_books(self) -> None:
        self._lines.note_late_ticks()
        stepper = self._loop.stepper
        self._course.finish(stepper.step, stepper.cut or self.clock.since, self._ended_at or perf_counter())

    def _make_record(self, error: BaseException | None) -> None:
        outcome: Outcome = "finished" if error is None else "failed"
        message = None if error is None else describe_error(error)
        if isinstance(error, Halt):
            outcome, message = "stopped", self._course.stop_reason
        elif isinstance(error, KeyboardInterrupt):
            outcome, message = "interrupted", None
        elif isinstance(error, SystemExit) and not error.code:
            outcome, message = "finished", None
        self.record = Record((self._ended_at or perf_counter()) - self._origin, outcome, message or None)
        self.record = replace(self.snapshot(), outcome=outcome, error=message or None, steps=self._bursts.ledger.steps)

    def _add_ranks(self) -> None:
        self.record = self._team.finish(self.record)
        self._notes = dict.fromkeys(self.record.notes) | self._notes

    def _probe_failed(self, error: Exception) -> None:
        if not self._loop.armed:  # a probe that was under way at the first failure
            return
        self._loop.armed = False
        with suppress(Exception):
            self._loop.cruise.land()
        self.note(f"Measuring stopped after {self._course.steps} steps: a probe failed ({describe_error(error)}).")
        self._loaders.starting.undo()
        self._files.stop_counting()
        self._probes.remove()
        self._limit_keeper.install(self._loop.thread, self._loaders.any_seen())

    def _watch(self) -> None:
        wait_s = 0.02
        try:
            while not self._done.wait(wait_s):
                wait_s = self._lines.glance()
                self._loaders.read_inbox()
        except Exception as error:
            self.note(f"Time by line is incomplete ({describe_error(error)}).")

    # What the loop reports

    def may_halt(self) -> None:
        self._course.may_halt(0)

    def _inspect(self, subject: Any, frame: FrameType) -> None:
        self._program.inspect(subject, frame)
        if isinstance(subject, torch.nn.Module) or not self._lines.loop_code:
            self._lines.loop_code.update(caller.f_code for caller in user_code.stack(frame))
        self._find_card()

    def _find_card(self) -> None:
        device = torch.device(self._program.model.device or "cuda")
        index = None if device.type != "cuda" else cuda.active_device() if device.index is None else device.index
        if index is not None and not self._cuda_seen:
            self._cuda_seen = True
            self._probes.install_for_cuda()
            self._monitor.meet_cards()
        if index != self.clock.card:
            self.clock.use(None if index is None else cuda_events.Events(index))
        elif self.clock.events:
            self.clock.events.follow_stream()
        if index is not None and device.index is not None and index not in self._monitor.used:
            self._monitor.used = sorted({index, *cuda.used_devices()})

    def _between_steps(self) -> tuple[int | None, int | None]:
        return self._program.memory(self.clock.card, perf_counter() - self._origin)

    # The record

    def snapshot(self) -> Record:
        """The run so far. From any thread, at a cost that does not grow with the run."""
        wall_s, ledger = (self._ended_at or perf_counter()) - self._origin, self._bursts.ledger
        (loaders, in_workers), calls = self._loaders.results(), ledger.calls()
        spans = sorted(ledger.spans.items(), key=lambda span: span.start_s) or [Span("outside", 0.0, wall_s)]
        overhead_s = self.clock.marking_s + self._bursts.booking_s + self._lines.sampler.cost_s + self._monitor.cost_s
        record = Record(
            wall_s,
            "running",
            started_at=self._started_at,
            spans=tuple(spans),
            samples=(*self._lines.samples(ledger.phase_of_state(), calls), *in_workers),
            calls=calls,
            loaders=loaders,
            storage=self._find_storage(),
            cards=self._monitor.cards(),
            readings=self._monitor.readings.items(),
            machine=self._machine_now(),
            model=self._program.model,
            clues=tuple(self._program.clues.copy().values()),
            overhead_s=overhead_s + self._probes_s(),
            notes=tuple(self._notes.copy()),
        )
        record = utilization.add_to(record, self._monitor.meters, whole(record), ended=self._ended_at is not None)
        return record if self._ended_at else self._team.add_to(record)

    def _probes_s(self) -> float:
        cruised = self._loop.cruise.steps
        return CRUISED_STEP_S * cruised + FULL_STEP_S * (self._course.steps - cruised)

    def _find_storage(self) -> Storage | None:
        paths = list(self._files.paths.copy())
        if paths and (self._storage is None or self._ended_at):
            self._storage = machine.storage_of(paths)
        return self._storage and replace(self._storage, files_per_batch=self._files.opens_per_batch or None)

    def _machine_now(self) -> Machine:
        spent: list[float | None] = [None, None]
        with suppress(AttributeError):
            pairs = zip(self._limits, self._read_limits())
            spent = [None if before is None or now is None else now - before for before, now in pairs]
        driver = {"Driver": self._monitor.driver} if self._monitor.driver else {}
        return replace(
            self._machine,
            throttled_s=spent[0],
            queued_s=spent[1],
            torch_threads=torch.get_num_threads() if self._ended_at else self._machine.torch_threads,
            no_cuda_reason=self._monitor.no_cuda_reason,
            versions=self._machine.versions | driver,
        )


def _disarm_in_child() -> None:
    settle()
    if recorder := Recorder._active:
        recorder._disarm(forked=True)
        recorder._loaders.close(forked=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disarm_in_child)
