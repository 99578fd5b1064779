"""Stack samples, on a random schedule that the program cannot shift.

A tick that falls in a call into C is handled at the call's end. It then stands for every tick that was due meanwhile.
Counting from one handling to the next instead would give such a call the time of the Python code before it.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter, thread_time
from types import FrameType
from typing import NamedTuple

from nbgpudiag.measure.sampling.timer import IntervalTimer
from nbgpudiag.runtime.guard import guarded
from nbgpudiag.runtime.user_code import Line


class Spot(NamedTuple):
    line: Line | None
    state: str
    activity: str
    loading: bool


SOONEST_S = 0.0005  # so that a tick does not interrupt the handler that asked for it


@dataclass(slots=True)
class SampledTime:
    """The sums over the stack samples of one spot."""

    seconds: float = 0.0
    cpu_s: float = 0.0
    weighted_at: float = 0.0  # each stack sample's seconds, multiplied by its time since the sampler's origin

    def __add__(self, other: SampledTime) -> SampledTime:
        return SampledTime(self.seconds + other.seconds, self.cpu_s + other.cpu_s, self.weighted_at + other.weighted_at)

    def scaled(self, share: float) -> SampledTime:
        """The given share of this time."""
        return SampledTime(share * self.seconds, share * self.cpu_s, share * self.weighted_at)


Tally = dict[Spot, SampledTime]


def add_tally(total: Tally, more: Tally) -> None:
    for spot, time in more.copy().items():
        total[spot] = total.get(spot, SampledTime()) + time


def interval_s(age_s: float) -> float:
    """Dense at first, for a quick verdict; a longer run gathers enough samples at a fraction of the cost."""
    return min(0.1, 0.008 + 0.015 * age_s)


class Sampler:
    """`classify` names what a stack is doing, and is told whether the thread mostly waited; None drops the sample."""

    def __init__(
        self, classify: Callable[[FrameType | None, bool], Spot | None], on_error: Callable[[Exception], None]
    ) -> None:
        self.tally: Tally = {}
        self.cost_s = 0.0
        self._classify = classify
        self._random = random.Random()
        self.origin = self._last = self._counted = self._due = perf_counter()
        self._last_cpu = 0.0
        self.ticker = IntervalTimer(guarded(self._tick, on_error))
        self.resting = False  # no tick is due

    def resume(self) -> None:
        self._last = self._counted = self._due = perf_counter()
        self._last_cpu, self.resting = thread_time(), False
        self._advance()
        self._ask()

    def _advance(self) -> float:
        """Returns the time that the ticks now due stand for. Uneven intervals cannot fall into step with the loop."""
        before, now = self._counted, perf_counter()
        while self._due <= now:
            self._counted = self._due
            self._due += interval_s(self._due - self.origin) * (0.5 + self._random.random())
        return self._counted - before

    def _ask(self) -> None:
        self.ticker.tick_in(max(SOONEST_S, self._due - perf_counter()))

    def _tick(self, _: int, frame: FrameType | None) -> None:
        try:
            if not self.resting and (weight_s := self._advance()):
                self.take(frame, thread_time(), weight_s)
        finally:
            if not self.resting:
                self._ask()

    def take(self, frame: FrameType | None, cpu: float | None = None, weight_s: float | None = None) -> None:
        now = perf_counter()
        seconds, cpu_s = now - self._last, 0.0 if cpu is None else cpu - self._last_cpu
        self._last, self._last_cpu, weight_s = now, cpu or 0.0, weight_s or seconds
        if spot := self._classify(frame, cpu_s < seconds / 2):
            time = self.tally.get(spot)
            if time is None:
                time = self.tally[spot] = SampledTime()
            time.seconds += weight_s
            time.cpu_s += weight_s * cpu_s / seconds if cpu_s else 0.0
            time.weighted_at += weight_s * (now - seconds / 2 - self.origin)
        self.cost_s += min(perf_counter() - now, 0.001)
