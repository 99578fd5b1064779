"""Adding up short stretches within one step, on the clock of the device that works in them, without waiting for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nbgpudiag.runtime import cuda


class Stopwatch:
    """Any thread may take marks. Only the training thread may read, since a query would break a graph capture."""

    def __init__(self, gpu: int | None, now: Callable[[], float]) -> None:
        """With no `gpu`, the time is the host's."""
        self.gpu = gpu
        self._now = now
        self._stretches: list[tuple[Any, Any]] = []
        self._is_spoiled = False

    def mark(self) -> Any:
        """Return this moment, in a form that only `add` understands."""
        if self.gpu is None:
            return self._now()
        if cuda.graph_capture_check()():  # the event would become a part of the graph
            self._is_spoiled = True
            return None
        event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.gpu))
        return event

    def add(self, start: Any) -> Any:
        """Count the time since the mark `start`, and return the mark at which it ends."""
        end = self.mark()
        self._stretches.append((start, end))
        return end

    def read(self) -> float | None:
        """Return the seconds of all stretches. None if there is none, or if the GPU has yet to finish them."""
        if not self._stretches or self._is_spoiled:
            return None
        if self.gpu is None:
            return float(sum(end - start for start, end in self._stretches))
        try:
            if cuda.graph_capture_check()() or not all(end.query() for _, end in reversed(self._stretches)):
                return None
            return float(sum(start.elapsed_time(end) for start, end in self._stretches)) / 1000
        except RuntimeError:  # after a CUDA error no event can be read
            return None
