"""The time limit of a click, and the user's Stop."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Protocol

from nbgpudiag.sandbox.exceptions import OutOfTime, StoppedByUser

PROGRESS_EVERY_S = 0.25


class Watcher(Protocol):
    """Told about reruns as they go, on the thread that asked for them."""

    def progress(self, text: str, share: float) -> None: ...

    def should_stop(self) -> bool: ...

    def allows_kernel(self) -> bool:
        """Whether the cell may be rerun inside the kernel, where it is less protected."""

    def done(self) -> None:
        """An experiment or a trace has been stored."""


class Unwatched:
    """The watcher of a run with no panel."""

    def progress(self, text: str, share: float) -> None:
        pass

    def should_stop(self) -> bool:
        return False

    def allows_kernel(self) -> bool:
        return True

    def done(self) -> None:
        pass


class Deadline:
    """Counts down from when it is made. Whatever takes time calls `check` often."""

    def __init__(self, seconds: float, watcher: Watcher, clock: Callable[[], float] = perf_counter) -> None:
        self.seconds = seconds
        self.watcher = watcher
        self.status = "Starting"
        self.interrupted = False
        self.stopped = False
        self._clock = clock
        self._began = clock()
        self._reserved_s = 0.0
        self._shown_at: float | None = None

    def reserve(self, seconds: float) -> None:
        """Keep this much of the time for cleaning up."""
        self._reserved_s += seconds

    @property
    def elapsed_s(self) -> float:
        return self._clock() - self._began

    @property
    def left_s(self) -> float:
        return self.seconds - self._reserved_s - self.elapsed_s

    def announce(self, status: str) -> None:
        """Tell the watcher at once what happens next."""
        self.status = status
        self._shown_at = None
        self.check()

    def has_ended(self) -> bool:
        """May be asked from any thread."""
        self.stopped = self.stopped or self.watcher.should_stop()
        return self.interrupted or self.stopped or self.left_s <= 0

    def show_progress(self) -> None:
        if self._shown_at is None or self._clock() - self._shown_at >= PROGRESS_EVERY_S:
            self._shown_at = self._clock()
            self.watcher.progress(self.status, min(1.0, self.elapsed_s / self.seconds))

    def check(self) -> None:
        """Show the progress, and raise KeyboardInterrupt, StoppedByUser or OutOfTime if the work must end."""
        self.show_progress()
        if not self.has_ended():
            return
        if self.interrupted:
            raise KeyboardInterrupt
        if self.stopped:
            raise StoppedByUser
        raise OutOfTime
