"""Adding up some parts of one step, on the clock of the device that works in them, without waiting for it."""

from __future__ import annotations

from collections.abc import Callable

from nbgpudiag.measure.timing.cuda_events import Stopwatch
from nbgpudiag.runtime import cuda


class TimedParts:
    """Any thread may time a part. Only the training thread may read, since a query would break a graph capture."""

    def __init__(self, gpu: int | None, now: Callable[[], float]) -> None:
        """With no `gpu`, the time is the host's."""
        self.gpu = gpu
        self._now = now
        self._running: Stopwatch | None = None
        self._stopped: list[Stopwatch] = []

    def start(self) -> None:
        """Begin a part. One that was begun and never stopped does not count."""
        self._running = None if self._is_capturing() else Stopwatch(self.gpu, self._now)

    def stop(self) -> None:
        """End the part under way, if any."""
        if self._running:
            self._running.stop()
            self._stopped.append(self._running)
            self._running = None

    def read(self) -> float | None:
        """Return the seconds of all parts. None if there is none, or if the GPU has yet to finish them."""
        try:
            if not self._stopped or self._is_capturing() or not all(part.done for part in reversed(self._stopped)):
                return None
            return sum(part.seconds for part in self._stopped)
        except RuntimeError:  # after a CUDA error no event can be read
            return None

    def _is_capturing(self) -> bool:
        """An event would then become a part of the CUDA graph."""
        return self.gpu is not None and cuda.graph_capture_check()()
