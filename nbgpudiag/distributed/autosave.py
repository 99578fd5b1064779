"""Measuring the rest of a process's life, so that a record is left however it ends. Owns its SIGTERM handler."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import select
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from time import perf_counter, thread_time

from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.record.model import Record
from nbgpudiag.runtime.guard import guarded

TERMINATED = "The job was ended by SIGTERM, as at Slurm's time limit or when another rank fails."
GRACE_S = 2.0  # for the main thread to notice SIGTERM. Slurm and torchrun send SIGKILL 30 s after it

# Interim records come quickly at first, so that a job that is killed early leaves one too.
FIRST_INTERVAL_S = 0.25
INTERVAL_GROWTH = 0.25  # seconds of interval for each second of the run
BUDGET = 0.01  # of a core. Records that cost more come less often...
MAX_STRETCH = 4  # ...but by this factor at most, so that a killed job loses little

_PIPE_BYTES = 1 << 16  # all that a pipe holds


class Autosave:
    """Runs a recorder, and hands `deliver` an interim record about every `every_s`, and then the last one.

    An interim record's outcome is `running`. On SIGTERM the last record is delivered, and the process then dies of
    that signal, as it would have. A program that handles SIGTERM itself keeps its handler.
    """

    def __init__(self, recorder: Recorder, deliver: Callable[[Record], None], every_s: float) -> None:
        self.recorder = recorder
        self._deliver = deliver
        self._every_s = every_s
        self._pid = os.getpid()
        self._began = perf_counter()
        self._delivering = threading.RLock()
        self._finishing = False
        self._last_delivered = False
        self._terminated = False
        self._handler = guarded(self._on_sigterm, on_error=lambda _: None)
        self._signal_reader, self._signal_writer = os.pipe()

    def start(self) -> None:
        """Start the recorder, and the thread that delivers interim records."""
        self.recorder.__enter__()
        if os.name != "posix":
            return
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self._install_handler()
        threading.Thread(target=self._deliver_periodically, name="nbgpudiag-report", daemon=True).start()

    def finish(self, error: BaseException | None) -> bool:
        """Deliver the last record. Returns whether `error` was only the recorder's way of stopping the loop."""
        if self._finishing or os.getpid() != self._pid:
            return False
        self._finishing = True
        error_type = None if error is None else type(error)
        halted = self.recorder.__exit__(error_type, error, None)
        self._send(self.recorder.record, last=True)
        if self._terminated:
            _die_of_sigterm()
        with suppress(ValueError):  # raised off the main thread
            self._remove_handler()
        return halted

    def _send(self, record: Record, *, last: bool = False) -> None:
        with self._delivering:
            if self._last_delivered:
                return
            self._last_delivered = last
            if last and self._terminated:
                record = replace(record, outcome="interrupted", error=TERMINATED)
            self._deliver(record)

    def _deliver_periodically(self) -> None:
        interval_s = FIRST_INTERVAL_S
        while not self._last_delivered:
            signalled, _, _ = select.select([self._signal_reader], [], [], interval_s)
            cpu_before_s = thread_time()
            if signalled and self._handler_is_installed():
                self._finish_for_main_thread()
            elif signalled:
                os.read(self._signal_reader, _PIPE_BYTES)
            with suppress(Exception):  # the last record may fare better, and reports its own failure
                self._send(self.recorder.snapshot())
            interval_s = self._next_interval_s(cost_s=thread_time() - cpu_before_s)

    def _next_interval_s(self, cost_s: float) -> float:
        age_s = perf_counter() - self._began
        planned_s = min(self._every_s, FIRST_INTERVAL_S + INTERVAL_GROWTH * age_s)
        affordable_s = min(cost_s / BUDGET, MAX_STRETCH * planned_s)
        return max(planned_s, affordable_s)

    def _finish_for_main_thread(self) -> None:
        """SIGTERM has come. If the main thread does not end the process within the grace time, this one does."""
        self._terminated = True
        threading.Event().wait(GRACE_S)
        try:
            self._send(self.recorder.snapshot(), last=True)
        finally:
            _die_of_sigterm()

    def _install_handler(self) -> None:
        signal.signal(signal.SIGTERM, self._handler)
        # Python's handler waits for the main thread, which may hang in a collective. faulthandler's is written in C,
        # and writes to the pipe at once.
        os.set_blocking(self._signal_writer, False)
        faulthandler.register(signal.SIGTERM, self._signal_writer, all_threads=False, chain=True)
        os.register_at_fork(after_in_child=self._remove_handler)

    def _remove_handler(self) -> None:
        if self._handler_is_installed():
            faulthandler.unregister(signal.SIGTERM)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _handler_is_installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) is self._handler

    def _on_sigterm(self, *_: object) -> None:
        if not self._handler_is_installed():
            return  # called by a handler that replaced it, such as Lightning's: the job goes on to end itself
        self._terminated = True
        signal.signal(signal.SIGCHLD, lambda *_: None)  # Slurm ends the workers too, and PyTorch would raise
        self.finish(KeyboardInterrupt())
        if os.getpid() != self._pid:
            _die_of_sigterm()


def _die_of_sigterm() -> None:
    ctypes.CDLL(None).signal(signal.SIGTERM, None)  # restores the default. Python's `signal` needs the main thread
    os.kill(os.getpid(), signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # a container's first process outlives the signal
