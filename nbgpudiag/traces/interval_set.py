"""Unions of time intervals, with vectorised queries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

Times = NDArray[np.float64]  # in seconds
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


class HasInterval(Protocol):
    """Anything with a start and an end, such as an event."""

    @property
    def start_s(self) -> float: ...

    @property
    def end_s(self) -> float: ...


class IntervalSet:
    """The union of some intervals. `starts_s` and `ends_s` hold it as disjoint intervals, in order."""

    def __init__(self, starts_s: Times, ends_s: Times) -> None:
        order = np.argsort(starts_s, kind="stable")
        starts_s = starts_s[order]
        latest_ends_s = np.maximum.accumulate(ends_s[order])

        # Overlapping intervals form a group. An interval opens one if it starts after all earlier ones have ended.
        opens_group = np.ones(len(order), bool)
        opens_group[1:] = starts_s[1:] > latest_ends_s[:-1]
        closes_group = np.roll(opens_group, -1)
        self.starts_s: Times = starts_s[opens_group]
        self.ends_s: Times = latest_ends_s[closes_group]

        # Both are indexed by the number of intervals that have started.
        self._total_s = np.append(0.0, np.cumsum(self.ends_s - self.starts_s))
        self._last_end_s = np.append(-np.inf, self.ends_s)

    @classmethod
    def of(cls, events: Sequence[HasInterval]) -> IntervalSet:
        """Return the time in which at least one of the events ran."""
        starts_s = np.array([event.start_s for event in events], float)
        ends_s = np.array([event.end_s for event in events], float)
        return cls(starts_s, ends_s)

    def with_intervals(self, starts_s: ArrayLike, ends_s: ArrayLike) -> IntervalSet:
        """Return the union of this set and the given intervals."""
        return IntervalSet(
            np.append(self.starts_s, starts_s),
            np.append(self.ends_s, ends_s),
        )

    def with_gaps_filled(self, fill: Mask) -> IntervalSet:
        """Return this set with some gaps closed. `fill` has an entry for each gap between two intervals."""
        gap_starts_s = self.ends_s[:-1]
        gap_ends_s = self.starts_s[1:]
        return self.with_intervals(gap_starts_s[fill], gap_ends_s[fill])

    def with_short_gaps_filled(self, limit_s: float, within: IntervalSet | None = None) -> IntervalSet:
        """Return this set with every gap under `limit_s` closed, or only those that start `within` another set."""
        gap_starts_s = self.ends_s[:-1]
        gap_ends_s = self.starts_s[1:]
        fill = gap_ends_s - gap_starts_s < limit_s
        if within is not None:
            fill &= within.contains(gap_starts_s)
        return self.with_gaps_filled(fill)

    def contains(self, times_s: Times) -> Mask:
        """Return whether each time is in the set. An interval includes its start and not its end."""
        started = np.searchsorted(self.starts_s, times_s, "right")
        return times_s < self._last_end_s[started]

    def seconds_between(self, edges_s: Times) -> Times:
        """Return how much of the set lies between each edge and the next."""
        started = np.searchsorted(self.starts_s, edges_s, "right")
        still_to_run_s = np.maximum(0.0, self._last_end_s[started] - edges_s)
        before_edge_s = self._total_s[started] - still_to_run_s
        return np.asarray(np.diff(before_edge_s))
