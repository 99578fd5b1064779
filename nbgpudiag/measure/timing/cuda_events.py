"""CUDA events as a second clock, read without ever waiting for the GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nbgpudiag.runtime import cuda

# The host's and the GPU's clocks drift apart by some microseconds a second, so they are aligned again this often.
RESYNC_S = 2.0


class Stamp(NamedTuple):
    """A recorded CUDA event."""

    event: Any
    idle: bool  # the stream was seen to be empty, so the event happened as it was recorded


class EventTimer:
    """Records events on one GPU's current stream, and converts them to the host's clock.

    Only the training thread may use it: a query from another thread would break a graph capture.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self._pool: list[Any] = []
        self._last_event: Any = None
        self._last_happened_at = 0.0
        self._resync_at = 0.0
        self._capturing = cuda.graph_capture_check()
        self.follow_stream()

    def follow_stream(self) -> None:
        """Record on the stream that is current now."""
        self._stream = torch.cuda.current_stream(self.index)

    def stamp(self, now: float) -> Stamp | None:
        """Record an event. None during a graph capture, which would make the event part of the graph."""
        if self._capturing():
            return None
        idle = now > self._resync_at and self._stream.query()
        if idle:
            self._resync_at = now + RESYNC_S
        event = self._pool.pop() if self._pool else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return Stamp(event, idle)

    def discard(self, stamp: Stamp) -> None:
        """Take back an event that will not be read."""
        self._pool.append(stamp.event)

    def done(self, stamp: Stamp) -> bool:
        """Whether the GPU has reached the event, so that it can be read."""
        return not self._capturing() and bool(stamp.event.query())

    def read(self, stamp: Stamp, recorded_at: float) -> float:
        """When a finished event happened, on the host's clock. Stamps must be read in the order of recording."""
        previous = self._last_event
        if previous is stamp.event:
            return self._last_happened_at
        happened_at = recorded_at
        if previous is not None:
            if not stamp.idle:
                elapsed_s = previous.elapsed_time(stamp.event) / 1000
                happened_at = max(recorded_at, self._last_happened_at + elapsed_s)
            self._pool.append(previous)
        self._last_event = stamp.event
        self._last_happened_at = happened_at
        return happened_at


class Stopwatch:
    """Times one stretch of work, from its making until `stop`: with events on that GPU, or else by the host's clock."""

    def __init__(self, gpu: int | None, now: Callable[[], float]) -> None:
        self._gpu = gpu
        self._now = now
        self._start = self._mark()
        self._end = self._start

    def stop(self) -> None:
        self._end = self._mark()

    @property
    def done(self) -> bool:
        """Whether `seconds` can be read without waiting."""
        return self._gpu is None or bool(self._end.query())

    @property
    def seconds(self) -> float:
        if self._gpu is None:
            return float(self._end - self._start)
        return float(self._start.elapsed_time(self._end)) / 1000

    def _mark(self) -> Any:
        if self._gpu is None:
            return self._now()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event
