"""Measuring the rest of a process's life, so that however the process ends, a record is left. Owns SIGTERM."""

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
from typing import TYPE_CHECKING

from nbgpudiag.record.model import Record
from nbgpudiag.runtime.guard import guarded

if TYPE_CHECKING:
    from nbgpudiag.measure.recorder import Recorder

TERMINATED = "The job was ended by SIGTERM, as at Slurm's time limit or when another rank fails."
GRACE_S = 2.0  # for the main thread to notice SIGTERM. Slurm and torchrun send SIGKILL 30 s after it
FIRST_S = 0.25  # before the first interim record; the wait then grows with the run
COST = 0.01  # interim records that take more than this share of a core come less often


class Autosave:
    """`deliver` gets interim records, whose outcome is `running`, at most `every_s` apart, and then the last one.

    On SIGTERM it gets the last one, and the process then dies of that signal, as it would have. A program that
    handles SIGTERM itself keeps its way.
    """

    def __init__(self, recorder: Recorder, deliver: Callable[[Record], None], every_s: float) -> None:
        self.recorder, self._deliver, self._every_s = recorder, deliver, every_s
        self._pid, self._began = os.getpid(), perf_counter()
        self._delivering = threading.RLock()
        self._finishing = self._delivered = self._terminated = False
        self._handler = guarded(self._on_sigterm, lambda _: None)
        self._signals, self._alarm = os.pipe()

    def start(self) -> None:
        self.recorder.__enter__()
        if os.name != "posix":
            return
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handler)
            # Python's handler waits for the main thread, which may hang in a collective. This one, in C, does not.
            os.set_blocking(self._alarm, False)
            faulthandler.register(signal.SIGTERM, self._alarm, all_threads=False, chain=True)
            os.register_at_fork(after_in_child=self._release_signal)
        threading.Thread(target=self._attend, name="nbgpudiag-report", daemon=True).start()

    def finish(self, error: BaseException | None) -> bool:
        """Deliver the last record. True if `error` was the recorder's own way of stopping the loop."""
        if self._finishing or os.getpid() != self._pid:
            return False
        self._finishing = True
        halted = self.recorder.__exit__(None if error is None else type(error), error, None)
        self._send(self.recorder.record, last=True)
        if self._terminated:
            self._die()
        with suppress(ValueError):  # not on the main thread
            self._release_signal()
        return halted

    def _send(self, record: Record, *, last: bool = False) -> None:
        with self._delivering:
            if not self._delivered:
                self._delivered = last
                ending = last and self._terminated
                self._deliver(replace(record, outcome="interrupted", error=TERMINATED) if ending else record)

    def _attend(self) -> None:
        wait_s = FIRST_S
        while not self._delivered:
            signalled, cpu_s = select.select([self._signals], [], [], wait_s)[0], thread_time()
            if signalled and self._handles_signal():
                self._terminated = True
                threading.Event().wait(GRACE_S)
                try:
                    self._send(self.recorder.snapshot(), last=True)
                finally:
                    self._die()
            elif signalled:
                os.read(self._signals, 1 << 16)
            with suppress(Exception):  # the last record may fare better, and reports its own failure
                self._send(self.recorder.snapshot())
            wait_s = min(self._every_s, FIRST_S + (perf_counter() - self._began) / 4)
            wait_s = max(wait_s, min(4 * wait_s, (thread_time() - cpu_s) / COST))

    def _handles_signal(self) -> bool:
        return signal.getsignal(signal.SIGTERM) is self._handler

    def _on_sigterm(self, *_: object) -> None:
        """Lightning's handler, like others, calls the one that it replaced: the job then goes on to end itself."""
        if self._handles_signal():
            self._terminated = True
            signal.signal(signal.SIGCHLD, lambda *_: None)  # Slurm ends the workers too, and PyTorch would raise
            self.finish(KeyboardInterrupt())
            if os.getpid() != self._pid:
                self._die()

    def _release_signal(self) -> None:
        if self._handles_signal():
            faulthandler.unregister(signal.SIGTERM)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    @staticmethod
    def _die() -> None:
        ctypes.CDLL(None).signal(signal.SIGTERM, None)  # Python's own `signal` serves the main thread only
        os.kill(os.getpid(), signal.SIGTERM)
        os._exit(128 + signal.SIGTERM)  # a container's first process outlives the signal
