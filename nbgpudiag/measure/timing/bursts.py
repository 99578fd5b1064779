"""Choosing which steps to time: short bursts, at random, within a budget."""

from __future__ import annotations

import math
import random
from collections import deque
from collections.abc import Callable
from time import thread_time

from nbgpudiag.measure.timing.aggregate import Aggregator, StepWindow, Timing
from nbgpudiag.measure.timing.phase_tracker import OTHER, SYNC, Pause, PhaseTracker
from nbgpudiag.record.model import Stage

BUDGET = 0.002  # of the run's time; the rest of the 1 % goal is for stack samples, NVML and the panel
EARLY_BUDGET = 0.01  # while that keeps a wait under a quarter of the run so far, so short runs show trends too
PROBE_S = 10e-6  # the probe that leads to a mark, with cold caches
FIRST_STEPS = 12  # always timed
LONG_STEP_S = 0.1  # these are all timed, for well under 1 %
BURST_STEPS = 3
LIGHT_STEPS = 6  # a shorter wait for the next burst does not repay taking probes off
MAX_WAIT_S = 1.5  # between bursts, so that the panel keeps moving
PAUSE_STEPS = 4  # a single wait longer than this many steps is a pause


class Bursts:
    """Takes finished steps, switches the clock's marking on and off, and books stretches once the GPU is past them."""

    def __init__(
        self, clock: PhaseTracker, between: Callable[[], tuple[int | None, int | None]], detail: Callable[[bool], bool]
    ) -> None:
        """`between` is called at the end of each stretch, and gives the memory in use.

        `detail` switches the probes that only timing needs, and says whether they are on.
        """
        self.clock, self._between, self._detail = clock, between, detail
        self.light = False  # they are off
        self.step_start = clock.since
        self.ledger = Aggregator(clock.since)
        self._stretch = StepWindow()
        self._waiting: deque[StepWindow] = deque()
        self._random = random.Random()  # the user's own generator must not move
        self._left, self._deadline = 1, 0.0
        self._timed: dict[Stage, int] = {}
        self._stage: Stage = "outside"
        self._step_s: float | None = None
        self._first_at: float | None = None
        self._marked = self._steps = 0
        self.booking_s = 0.0
        self.finished = False

    def begin(self) -> None:
        self.clock.marks = []
        self.clock.enter(OTHER)
        self.step_start = self.ledger.origin = self.ledger.until = self.clock.since

    def add(self, stage: Stage, training: bool, samples: int, end: float) -> None:
        """A step, or the time outside the loop, has lasted from the previous one until `end`."""
        clock, rows = self.clock, self._stretch.rows
        rows.append((stage, training, samples, end - self.step_start))
        if clock.marks is not None or clock.pauses:
            self._keep_detail(stage, end)
        self.step_start = end
        self._left -= 1
        if stage != self._stage:
            self._stage = stage
            if self._timed.get(stage, 0) < FIRST_STEPS and clock.marks is None:
                self._left = 0
        if self._left <= 0 or end > self._deadline:
            self._turn(end)

    def add_many(self, stage: Stage, samples: list[int], ends: list[float], pauses: list[list[Pause]]) -> None:
        stretch, training = self._stretch, stage == "training"
        if ends:
            earlier = self.clock.take_pauses(ends[0])
            found = [earlier or (pauses[0] if pauses else []), *pauses[1:]]
            stretch.pauses |= {row: some for row, some in enumerate(found, len(stretch.rows)) if some}
            starts = [self.step_start, *ends]
            stretch.rows += [(stage, training, count, end - start) for count, start, end in zip(samples, starts, ends)]
            self.step_start, self._left = ends[-1], self._left - len(ends)

    def leeway(self) -> tuple[int, float]:
        """How many steps may go by unmarked, and until when."""
        return (self._left - 1 if self.light else 0), self._deadline

    def _keep_detail(self, stage: Stage, end: float) -> None:
        clock, stretch = self.clock, self._stretch
        row, pauses = len(stretch.rows) - 1, clock.take_pauses(end)
        if marks := clock.take_marks(self.step_start, end):
            steady = stage in ("training", "evaluation") and self._step_s is not None
            stretch.timings[row] = Timing(marks, clock.events, clock.pause_s if steady else math.inf)
            self._timed[stage] = self._timed.get(stage, 0) + 1
        elif pauses:
            stretch.pauses[row] = pauses

    def _turn(self, now: float) -> None:
        clock, stretch = self.clock, self._stretch
        self._deadline = now + MAX_WAIT_S
        if clock.marks is None:  # this step is under way already, so the burst starts with the next
            clock.marks, self._left, self.light = [], BURST_STEPS + 1, False
            self._detail(True)
            return
        if not stretch.timings:
            return
        began = thread_time()
        stretch.memory = self._between()
        self._waiting.append(stretch)
        self._stretch = StepWindow()
        while self._waiting and self._waiting[0].ready():
            self._book(self._waiting.popleft())
        self.booking_s += thread_time() - began
        self._left = self._steps_to_skip(stretch, now)
        if self._left > 1:
            clock.marks = None
            # Behind a backlog the probes cost nothing, and they must see where the host finally waits for it.
            if self._left > LIGHT_STEPS and not self._waiting:
                self.light = not self._detail(False)
        else:
            self._left = 1 if self._step_s is None or self._step_s > 2 * LONG_STEP_S else BURST_STEPS

    def _steps_to_skip(self, stretch: StepWindow, now: float) -> int:
        clock, marked = self.clock, self._marked
        self._marked, self._steps = clock.marked, self._steps + len(stretch.rows)
        if self._stage not in ("training", "evaluation"):
            return 0
        step_s = sum(row[3] for row in stretch.rows) / len(stretch.rows)
        self._step_s = step_s = (step_s + (self._step_s or step_s)) / 2
        clock.pause_s = max(0.002, PAUSE_STEPS * step_s)
        self._first_at = self._first_at or now
        if self._timed.get(self._stage, 0) < FIRST_STEPS or step_s >= LONG_STEP_S:
            return 0
        cost_s = (clock.marked - marked) * (PROBE_S + (clock.marking_s + self.booking_s) / clock.marked)
        wait_s = min(cost_s / BUDGET, max(cost_s / EARLY_BUDGET, (now - self._first_at) / 4), MAX_WAIT_S * 0.6)
        steps = wait_s / step_s - len(stretch.timings)
        if self._waiting:  # behind a backlog marking is free, and steps last far longer than the host can tell
            steps = min(steps, self._steps / 3)
        return round(steps * self._random.uniform(0.5, 1.5))

    def _book(self, stretch: StepWindow) -> None:
        self.ledger.book(stretch, self.clock.marking_s / max(1, self.clock.marked))

    def finish(self, last: tuple[Stage, bool, int, float] | None, drained_at: float) -> None:
        """Book the last step, if any, and the time after it. The clock's latest change is the code's end."""
        clock, self.finished = self.clock, True
        self._left, self._deadline, self._stage = 3, math.inf, last[0] if last else "outside"
        if last:
            self.add(*last)
            # What the GPU still had to do when the loop ended was the steps' work.
            waited_s = sum(pause.seconds for pause in clock.pauses if pause.state == SYNC)
            self._stretch.ends_at = last[3] + waited_s + drained_at - clock.since
            clock.pauses = [pause for pause in clock.pauses if pause.state != SYNC]
        self._waiting.append(self._stretch)
        self._stretch, self._stage = StepWindow(), "outside"
        self.add("outside", False, 0, clock.since)
        self._waiting.extend([self._stretch, StepWindow([("outside", False, 0, 1.0)], ends_at=drained_at)])
        clock.marks = None
        while self._waiting:
            stretch = self._waiting.popleft()
            if not self._usable(stretch):
                stretch.timings.clear()
            self._book(stretch)

    @staticmethod
    def _usable(stretch: StepWindow) -> bool:
        try:
            return stretch.ready()
        except RuntimeError:  # after a CUDA error no event can be read, but the counts still hold
            return False
