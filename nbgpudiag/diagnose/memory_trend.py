"""Telling memory that rises steadily from a warm-up, a plateau, noise and a sweep of several models."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from nbgpudiag.diagnose.quarters import QUARTERS, comparable_spans, split_into_quarters
from nbgpudiag.record.model import Record, Span

MIN_RATE_RATIO = 0.25  # of the slowest rise between quarters to the fastest; a cache that fills up levels off more
MIN_LATE_RATE_RATIO = 0.5  # of the rise a step in the second half of the steps to the first; a leak keeps its rate
LAST_STRETCH = 0.25  # of the steps. A shorter one could lie between two rises of a leak that comes once an epoch


class _MemoryUse(NamedTuple):
    time_s: float
    steps: int  # of training, so far
    used_bytes: int


class Rise(NamedTuple):
    """A steady rise over a series of training steps."""

    start_s: float
    seconds: float
    steps: int
    bytes: int
    last_bytes: int  # the level that it has reached

    @property
    def step_bytes(self) -> float:
        return self.bytes / max(1, self.steps)

    def seconds_for(self, more_bytes: float) -> float:
        """How long it takes to rise by so much more."""
        return more_bytes * self.seconds / self.bytes


def find_rises(record: Record, used_bytes: Callable[[Span], int | None], min_bytes: float) -> Iterator[Rise]:
    """Yield the rises of `min_bytes` or more. In a sweep, only the readings of one model are compared."""
    training = [span for span in record.spans if span.stage == "training"]
    steps_by_end = dict(zip(map(id, training), accumulate(span.steps for span in training)))
    for spans in comparable_spans(record, used_bytes):
        uses = [
            _MemoryUse(span.start_s + span.seconds, steps_by_end[id(span)], used_bytes(span) or 0) for span in spans
        ]
        if not _grows_steadily(uses, min_bytes):
            continue
        first, *_, last = uses
        if last.used_bytes > first.used_bytes:
            yield Rise(
                start_s=first.time_s,
                seconds=last.time_s - first.time_s,
                steps=last.steps - first.steps,
                bytes=last.used_bytes - first.used_bytes,
                last_bytes=last.used_bytes,
            )


def _grows_steadily(uses: list[_MemoryUse], min_bytes: float) -> bool:
    """Judge by the lowest use in each quarter, which leaves out memory that is freed again."""
    if len(uses) < QUARTERS:
        return False
    lows = [min(quarter, key=lambda use: use.used_bytes) for quarter in split_into_quarters(uses)]
    rates = [_bytes_per_step(earlier, later) for earlier, later in pairwise(lows)]
    grown_bytes = lows[-1].used_bytes - lows[0].used_bytes
    return grown_bytes >= min_bytes and min(rates) >= MIN_RATE_RATIO * max(rates) and _still_grows(uses)


def _still_grows(uses: list[_MemoryUse]) -> bool:
    """Return whether the rise keeps its rate in the second half of the steps, and in their last stretch.

    Readings are dense at first, so all four quarters of them may lie within a warm-up. The steps' halves cannot.
    """
    first, *inner, last = uses
    steps = last.steps - first.steps
    middle = min(inner, key=lambda use: abs(use.steps - first.steps - steps / 2))
    late = min(inner, key=lambda use: abs(last.steps - use.steps - LAST_STRETCH * steps))
    early_rate = _bytes_per_step(first, middle)
    has_levelled_off = _bytes_per_step(late, last) < MIN_RATE_RATIO * early_rate
    return _bytes_per_step(middle, last) >= MIN_LATE_RATE_RATIO * early_rate and not has_levelled_off


def _bytes_per_step(earlier: _MemoryUse, later: _MemoryUse) -> float:
    """Return the rise for each step. A rate by time would vary with other programs on the machine."""
    return (later.used_bytes - earlier.used_bytes) / max(1, later.steps - earlier.steps)
