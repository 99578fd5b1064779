"""Sets of moments in time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Times = NDArray[np.float64]


class Cover:
    """The union of some intervals, each a sequence that begins with its start and end."""

    def __init__(self, intervals: Iterable[Sequence[Any]]) -> None:
        pairs = np.array([(interval[0], interval[1]) for interval in intervals], float).reshape(-1, 2)
        pairs = pairs[np.argsort(pairs[:, 0], kind="stable")]
        reach = np.maximum.accumulate(pairs[:, 1])
        opens = np.ones(len(pairs), bool)
        opens[1:] = pairs[1:, 0] > reach[:-1]
        self.starts: Times = pairs[opens, 0]
        self.ends: Times = reach[np.roll(opens, -1)]
        self._totals = np.concatenate([[0.0], np.cumsum(self.ends - self.starts)])
        self._last_ends = np.concatenate([[-np.inf], self.ends])

    def __len__(self) -> int:
        return len(self.starts)

    def holds(self, times: ArrayLike) -> NDArray[np.bool_]:
        return np.asarray(np.asarray(times) < self._last_ends[np.searchsorted(self.starts, times, "right")])

    def seconds_between(self, edges: ArrayLike) -> Times:
        """The time covered between each edge and the next."""
        begun = np.searchsorted(self.starts, edges, "right")
        covered: Times = self._totals[begun] - np.maximum(0.0, self._last_ends[begun] - np.asarray(edges))
        return covered[1:] - covered[:-1]

    def bridged(self, gap_s: float, within: Cover | None = None) -> Cover:
        """With every shorter gap filled, or only those that lie `within` another cover."""
        short = self.starts[1:] - self.ends[:-1] < gap_s
        if within is not None:
            short &= within.holds(self.ends[:-1])
        return Cover([*zip(self.starts, self.ends), *zip(self.ends[:-1][short], self.starts[1:][short])])
