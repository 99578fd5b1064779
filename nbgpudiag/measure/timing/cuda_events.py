"""CUDA events as a second clock, read without ever waiting for the GPU. Owns `torch.cuda`'s private API."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from nbgpudiag.runtime import cuda

# The host's and the card's clocks drift apart by some microseconds a second.
RESYNC_S = 2.0


class Stamp(NamedTuple):
    event: Any
    idle: bool  # the GPU was seen to have nothing queued, so the event happened at once


class Events:
    """Pooled events on one card. Used only on the training thread: another's query would break a graph capture."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._pool: list[Any] = []
        self._last: tuple[Any, float] | None = None
        self._resync_at = 0.0
        self._capturing = cuda.graph_capture_check()
        self.follow_stream()

    def follow_stream(self) -> None:
        self._stream = torch.cuda.current_stream(self.index)

    def stamp(self, now: float) -> Stamp | None:
        if self._capturing():
            return None
        idle = now > self._resync_at and self._stream.query()
        if idle:
            self._resync_at = now + RESYNC_S
        event = self._pool.pop() if self._pool else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return Stamp(event, idle)

    def done(self, stamp: Stamp) -> bool:
        return not self._capturing() and bool(stamp.event.query())

    def read(self, stamp: Stamp, recorded_at: float) -> float:
        """When a finished event happened, on the host's clock. Stamps are read in order."""
        happened_at = recorded_at
        if self._last:
            previous, previous_at = self._last
            if previous is stamp.event:
                return previous_at
            if not stamp.idle:
                happened_at = max(recorded_at, previous_at + previous.elapsed_time(stamp.event) / 1000)
            self._pool.append(previous)
        self._last = stamp.event, happened_at
        return happened_at
