"""Reruns inside the kernel, for when there can be no second process. docs/safety.md lists what is weaker."""

from __future__ import annotations

import gc
import multiprocessing.util
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

import torch

from nbgpudiag.runtime import halt
from nbgpudiag.sandbox.copying.copy import Copy
from nbgpudiag.sandbox.copying.file_format import Manifest
from nbgpudiag.sandbox.deadline import Deadline
from nbgpudiag.sandbox.effects import compiler_caches, open_files
from nbgpudiag.sandbox.effects.containment import Containment
from nbgpudiag.sandbox.effects.file_overlay import FileView
from nbgpudiag.sandbox.effects.scope import outside
from nbgpudiag.sandbox.process.child import Supervisor
from nbgpudiag.sandbox.rerun import Answer, Rerun, TaskRunner
from nbgpudiag.sandbox.scratch import Scratch
from nbgpudiag.sandbox.state.cell_start import RerunnableCell

T = TypeVar("T")
POLL_EVERY_S = 0.2  # for Stop and the deadline, while the cell does something other than steps


class InKernel:
    """Runs tasks on fresh copies in the kernel's own process, as `Child` does in another."""

    def __init__(
        self, cell: RerunnableCell, copy: Copy, manifest: Manifest, scratch: Scratch, deadline: Deadline
    ) -> None:
        self._cell = cell
        self._deadline = deadline
        self._containment = Containment(scratch, compiler_caches.real_folders(), ports=None)
        self._runner = TaskRunner(
            copy.file, manifest, self._containment, shared=copy.shared, between_steps=self._between_steps
        )
        self._supervisor = Supervisor(scratch)
        # Workers' sockets lie in this folder, which is made once in a process. It must be real, and outlast the rerun.
        multiprocessing.util.get_temp_dir()
        self._is_watchdogs_signal = False
        gc.collect()  # old garbage may have files to flush, and must not do that inside
        self._has_frozen = not gc.get_freeze_count()
        if self._has_frozen:  # makes the collection after each rerun take milliseconds
            gc.freeze()

    def run(self, task: Callable[[Rerun], T], view: FileView) -> Answer[T]:
        try:
            with ExitStack() as stack:
                stack.enter_context(self._interruptible())
                stack.enter_context(self._cell.quiet())
                stack.callback(self._containment.close)
                self._containment.open()
                with outside(), self._thawed():
                    open_files.discard_writes(self._containment.replace)
                return self._runner.perform(task, view)
        finally:
            self._deadline.check()

    @contextmanager
    def _thawed(self) -> Iterator[None]:
        """`gc.get_objects` leaves frozen objects out."""
        if self._has_frozen:
            gc.unfreeze()
        yield
        if self._has_frozen:
            gc.freeze()

    def _between_steps(self) -> None:
        with outside():
            self._deadline.show_progress()
            if self._deadline.has_ended():
                raise halt.Halt

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """An interrupt, Stop and the deadline end the cell's code, and wait while anything else runs."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        done = threading.Event()
        watchdog = threading.Thread(target=self._watch, args=(done,), name="nbgpudiag-stop", daemon=True)
        previous = signal.signal(signal.SIGINT, self._on_interrupt)
        watchdog.start()
        try:
            yield
        finally:
            done.set()
            watchdog.join()
            signal.signal(signal.SIGINT, previous)

    def _watch(self, done: threading.Event) -> None:
        while not done.wait(POLL_EVERY_S):
            with suppress(Exception):
                if self._deadline.has_ended() and self._cell_is_running():
                    self._is_watchdogs_signal = True
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _cell_is_running(self) -> bool:
        return Containment.active is self._containment and self._containment.scope.is_running

    def _on_interrupt(self, *_: object) -> None:
        if not self._is_watchdogs_signal:
            self._deadline.interrupted = True
        self._is_watchdogs_signal = False
        if self._cell_is_running():
            halt.unwind(halt.Halt())

    def close(self) -> None:
        if self._has_frozen:
            gc.unfreeze()
        self._supervisor.end()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            if hasattr(torch._C, "_host_emptyCache"):  # the pinned batches
                torch._C._host_emptyCache()
