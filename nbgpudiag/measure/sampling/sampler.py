"""Taking stack samples on a random schedule that the program cannot shift, and adding up their time.

A tick of the timer that falls in a call into C is handled at the call's end. Its stack sample then stands for every
tick that was due meanwhile. Weighting it by the time since the previous stack sample would instead give such a call
the time of the Python code before it.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter, thread_time
from types import FrameType
from typing import NamedTuple

from nbgpudiag.measure.sampling.cpu_speed import cpu_speed
from nbgpudiag.measure.sampling.timer import IntervalTimer, SignalHandler
from nbgpudiag.record.model import FrameworkPart
from nbgpudiag.runtime.guard import guarded
from nbgpudiag.runtime.user_code import Line

# Stack samples are dense at first, for a quick verdict. A longer run gathers enough of them at a fraction of the cost.
FIRST_INTERVAL_S = 0.008
LONGEST_INTERVAL_S = 0.1
INTERVAL_GROWTH = 0.015  # seconds of interval for each second of the run, so the longest is reached after 6 s

# Shares of the run's time. Stack samples that cost more come further apart, and reach the longest interval later.
EARLY_BUDGET = 0.015
BUDGET = 0.0015
COST_WEIGHT = 0.2  # of the latest stack sample in the moving average of their cost

MIN_DELAY_S = 0.0005  # so that a tick does not interrupt the handler that asked for it
MAX_COST_S = 0.001  # a stack sample that took longer lost its core or the GIL, which is not its cost
LONG_CALL_S = 0.0003  # delivering a signal and launching an operation both take a fraction of this
WAITING_CPU_SHARE = 0.5  # a thread that ran for less than this share of an interval mostly waited


class Spot(NamedTuple):
    """What a stack sample found the thread doing. Stack samples with equal spots are added up."""

    line: Line | None  # the innermost line of the user's code
    state: str  # a state of the phase tracker
    activity: str  # what ran below the line: see `activity.py`
    loading: bool  # whether that was part of loading data
    part: FrameworkPart | None = None  # these four are as in `LineSample`
    callee: str | None = None
    operands: str | None = None
    in_hook: bool = False


@dataclass(slots=True)
class SampledTime:
    """The sums over the stack samples of one spot."""

    seconds: float = 0.0
    cpu_s: float = 0.0
    weighted_at: float = 0.0  # each stack sample's seconds, multiplied by its time since the sampler's origin
    cpu_work: float = 0.0  # each stack sample's CPU seconds, multiplied by the core's speed at that moment

    @property
    def mean_time_s(self) -> float:
        """When this time was spent on average, in seconds since the sampler's origin."""
        if not self.seconds:
            return 0.0
        return self.weighted_at / self.seconds

    def __add__(self, other: SampledTime) -> SampledTime:
        return SampledTime(
            seconds=self.seconds + other.seconds,
            cpu_s=self.cpu_s + other.cpu_s,
            weighted_at=self.weighted_at + other.weighted_at,
            cpu_work=self.cpu_work + other.cpu_work,
        )

    def scaled(self, share: float) -> SampledTime:
        """The given share of this time."""
        return SampledTime(
            seconds=share * self.seconds,
            cpu_s=share * self.cpu_s,
            weighted_at=share * self.weighted_at,
            cpu_work=share * self.cpu_work,
        )


Tally = dict[Spot, SampledTime]


def add_tally(total: Tally, more: Tally) -> None:
    """Add `more` to `total`. Entries are replaced and never changed, so `total` may be a shallow copy."""
    for spot, time in more.copy().items():  # copied, since a tick may add a spot meanwhile
        earlier = total.get(spot)
        if earlier is None:
            earlier = SampledTime()
        total[spot] = earlier + time


def interval_s(age_s: float, cost_s: float = 0.0) -> float:
    """The mean time between stack samples that cost `cost_s` each, `age_s` into a run."""
    growing_s = FIRST_INTERVAL_S + INTERVAL_GROWTH * age_s  # so that no stack sample stands for much of the run
    longest_s = max(LONGEST_INTERVAL_S, cost_s / BUDGET)
    return max(cost_s / EARLY_BUDGET, min(growing_s, longest_s))


class Sampler:
    """Takes stack samples of the main thread, and adds their time to `tally`.

    Start `ticker`, then call `resume`. Where there can be no timer, another thread calls `take` instead.

    `classify(frame, waited)` gives a stack's spot, or None to drop the stack sample. `waited` says whether the thread
    mostly waited since the previous one. An error in a tick goes to `on_error`.
    """

    def __init__(
        self,
        classify: Callable[[FrameType | None, bool], Spot | None],
        on_error: Callable[[Exception], None],
        *,
        clock: Callable[[], float] = perf_counter,
        cpu_clock: Callable[[], float] = thread_time,
        make_timer: Callable[[SignalHandler], IntervalTimer] = IntervalTimer,
    ) -> None:
        self.tally: Tally = {}
        self.cost_s = 0.0  # the time spent taking stack samples
        self.origin = clock()  # when the run began
        self.resting = False  # while true, ticks are ignored and none is requested
        self.tick_was_held_up = False  # the latest tick had to wait for a long call into C to return
        self.ticker = make_timer(guarded(self._tick, on_error))
        self._usual_cost_s = 0.0
        self._classify = classify
        self._clock = clock
        self._cpu_clock = cpu_clock
        self._random = random.Random()  # our own, so that the user's random numbers are not disturbed

        # The schedule: when the latest counted tick was due, and when the next one is.
        self._counted_until = self.origin
        self._next_due = self.origin
        self._requested_for = self.origin

        # The clocks' readings at the previous stack sample.
        self._previous_at = self.origin
        self._previous_cpu_s = 0.0

    def resume(self) -> None:
        """Start the schedule afresh and request a tick. The time before this call is not counted."""
        now = self._clock()
        self._counted_until = now
        self._next_due = now
        self._previous_at = now
        self._previous_cpu_s = self._cpu_clock()
        self.resting = False
        self._count_due_ticks()
        self._request_tick()

    def take(self, frame: FrameType | None, cpu_time_s: float | None = None, weight_s: float | None = None) -> None:
        """Add one stack sample of `frame` to the tally.

        `cpu_time_s` is the sampled thread's CPU clock; without it, the thread is taken to have waited.
        `weight_s` is the time that the stack sample stands for, by default the time since the previous one.
        """
        now = self._clock()
        elapsed_s = now - self._previous_at
        self._previous_at = now
        if cpu_time_s is None:
            ran_s = 0.0
            self._previous_cpu_s = 0.0
        else:
            ran_s = cpu_time_s - self._previous_cpu_s
            self._previous_cpu_s = cpu_time_s
        if not weight_s:
            weight_s = elapsed_s

        waited = ran_s < WAITING_CPU_SHARE * elapsed_s
        spot = self._classify(frame, waited)
        if spot is not None:
            time = self.tally.get(spot)
            if time is None:
                time = SampledTime()
                self.tally[spot] = time
            time.seconds += weight_s
            if ran_s:
                cpu_s = weight_s * ran_s / elapsed_s
                time.cpu_s += cpu_s
                time.cpu_work += cpu_s * cpu_speed()
            midpoint_s = now - elapsed_s / 2 - self.origin
            time.weighted_at += weight_s * midpoint_s
        cost_s = min(self._clock() - now, MAX_COST_S)
        self.cost_s += cost_s
        lost_s = 0.0 if waited else cost_s  # what the thread waits for goes on meanwhile
        self._usual_cost_s += COST_WEIGHT * (lost_s - self._usual_cost_s)

    def _tick(self, _signal: int, frame: FrameType | None) -> None:
        """The timer's signal handler."""
        if self.resting:
            return
        try:
            self.tick_was_held_up = self._clock() - self._requested_for > LONG_CALL_S
            weight_s = self._count_due_ticks()
            if weight_s:
                self.take(frame, self._cpu_clock(), weight_s)
        finally:
            if not self.resting:  # `classify` may have set it
                self._request_tick()

    def _count_due_ticks(self) -> float:
        """Move the schedule past the present. Returns the time that the ticks which were due stand for."""
        counted_before = self._counted_until
        now = self._clock()
        while self._next_due <= now:
            self._counted_until = self._next_due
            jitter = 0.5 + self._random.random()  # uneven intervals cannot fall into step with the user's loop
            self._next_due += interval_s(self._next_due - self.origin, self._usual_cost_s) * jitter
        return self._counted_until - counted_before

    def _request_tick(self) -> None:
        now = self._clock()
        delay_s = max(MIN_DELAY_S, self._next_due - now)
        self._requested_for = now + delay_s
        self.ticker.tick_in(delay_s)
