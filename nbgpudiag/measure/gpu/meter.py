"""Averaging NVML's utilization readings over a run, with a correction for their delay."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

# NVML averages utilization over a period between these two, depending on the product.
SHORTEST_PERIOD_S = 0.2
LONGEST_PERIOD_S = 1.0

# The share of a run that readings must cover for their mean to stand for the run. A higher share would discard the
# mean after a brief failure of NVML, and a lower one would pass off a part of the run as the whole.
MIN_COVERAGE = 0.8
COVERAGE_SLACK_S = 0.5  # readings lag the run by a poll or more, which is a large share of a short run

# With more load than this from other processes, NVML's figure does not describe this job. Up to it, the error that
# they cause is accepted in return for a measurement in place of an estimate.
NEGLIGIBLE_LOAD = 0.05

IDLE_POLL_INTERVAL_S = 0.02  # short, since the report waits until a low reading is seen


class _Interval(NamedTuple):
    """The time between two readings."""

    start_s: float
    end_s: float
    utilization: float


class UtilizationMeter:
    """Integrates one GPU's utilization over time.

    Each of NVML's readings describes its last whole averaging period, so it is about one period late.
    """

    def __init__(
        self,
        clock: Callable[[], float] = time.perf_counter,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.covered_s = 0.0  # the time for which NVML gave readings
        self.latest: float | None = None  # None if the latest reading failed
        self.latest_s = 0.0
        self.lowest = 1.0

        self._clock = clock
        self._sleep = sleep
        self._busy_s = 0.0  # the integral of the readings
        self._early_intervals: list[_Interval] = []  # those that may lie in the first period
        self._changed_s: float | None = None  # when a reading last differed from the one before
        self._shortest_change_s: float | None = None  # the least time between two such changes

    def add(self, time_s: float, utilization: float | None) -> None:
        """Add a reading taken `time_s` after the run's start. None stands for a failed reading."""
        if utilization is not None:
            self._integrate(time_s, utilization)
            self.lowest = min(self.lowest, utilization)
            if self.latest is not None and utilization != self.latest:
                self._note_change(time_s)
        self.latest = utilization
        self.latest_s = time_s

    @property
    def period_s(self) -> float:
        """NVML's averaging period, estimated from how quickly the readings have changed."""
        return max(SHORTEST_PERIOD_S, self._shortest_change_s or 0.0)

    @property
    def longest_period_s(self) -> float:
        """The longest that NVML's period can be. Readings that have stayed the same rule out no length."""
        return max(SHORTEST_PERIOD_S, self._shortest_change_s or LONGEST_PERIOD_S)

    @property
    def idle_watch_s(self) -> float:
        """How long after this job's work a reading is sure to describe a whole period without it."""
        return 2 * self.longest_period_s + IDLE_POLL_INTERVAL_S

    def mean(self, wall_s: float) -> float | None:
        """Compute the mean utilization of a run of `wall_s`, or None if the readings cannot stand for the run.

        The first period's readings describe the time before the run, so they are left out. No reading describes the
        run's last period, so the latest one stands in for it.
        """
        period_s = self.period_s
        latest = self.latest
        if latest is None:
            return None
        if wall_s < 2 * period_s:  # no whole period is sure to lie inside the run
            return None
        if self.covered_s < MIN_COVERAGE * wall_s - COVERAGE_SLACK_S:
            return None
        busy_s = self._busy_s - self._busy_until(period_s) + latest * period_s
        share = busy_s / max(self.covered_s, period_s)
        return min(1.0, max(0.0, share))

    def watch_idle(self, read_utilization: Callable[[], float | None]) -> None:
        """After the run, read on for up to `idle_watch_s`, so that `lowest` falls to the load of other processes."""
        deadline = self._clock() + self.idle_watch_s
        while self.lowest > NEGLIGIBLE_LOAD and self._clock() < deadline:
            self._sleep(IDLE_POLL_INTERVAL_S)
            utilization = read_utilization() or 0.0  # a failed reading is no evidence of load
            self.lowest = min(self.lowest, utilization)

    def _integrate(self, time_s: float, utilization: float) -> None:
        """Add the time since the previous reading, by the trapezoidal rule."""
        if self.latest is not None:
            utilization = (utilization + self.latest) / 2
        seconds = time_s - self.latest_s
        self._busy_s += utilization * seconds
        self.covered_s += seconds
        if self.latest_s < LONGEST_PERIOD_S:
            self._early_intervals.append(_Interval(self.latest_s, time_s, utilization))

    def _note_change(self, time_s: float) -> None:
        if self._changed_s is not None:
            shortest_s = self._shortest_change_s or LONGEST_PERIOD_S
            self._shortest_change_s = min(shortest_s, time_s - self._changed_s)
        self._changed_s = time_s

    def _busy_until(self, time_s: float) -> float:
        """The integral of the readings up to `time_s`, which must not exceed `LONGEST_PERIOD_S`."""
        busy_s = 0.0
        for interval in self._early_intervals:
            if interval.start_s < time_s:
                seconds = min(interval.end_s, time_s) - interval.start_s
                busy_s += interval.utilization * seconds
        return busy_s
