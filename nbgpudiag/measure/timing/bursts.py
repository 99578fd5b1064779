"""Choosing which steps to time: short bursts, at random intervals, within a budget."""

from __future__ import annotations

import math
import random
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from nbgpudiag.measure.timing.aggregate import Aggregator
from nbgpudiag.measure.timing.phase_tracker import MIN_PAUSE_S, OTHER, SYNC, TRANSFER, Mark, Pause, PhaseTracker
from nbgpudiag.measure.timing.window import STEADY_STAGES, Anchor, CoreTime, Memory, RowStage, StepWindow, Timing

BUDGET = 0.0015  # of the run's time; the rest of the 1 % goal is for stack samples, NVML and the panel
# A short run needs several bursts to show a trend. So early on, bursts may cost up to EARLY_BUDGET,
# to keep the interval between them under EARLY_INTERVAL of the time so far.
EARLY_BUDGET = 0.01
EARLY_INTERVAL = 0.25
FIRST_STEPS = 12  # of each stage are timed, so that a short run has phases too
CHEAP_STEP_S = 0.002  # if timing a step costs more, only BURST_STEPS of the first steps are timed
LONG_STEP_S = 0.1  # steps this long are all timed, if that is cheap or costs at most LONG_STEP_BUDGET
LONG_STEP_BUDGET = 0.005
BURST_STEPS = 3  # more than one, since work that recurs every other step would else be seen or missed by chance
MIN_STEPS_WITHOUT_DETAIL = 6  # fewer cheap steps do not repay taking the detail probes off and on
ACTIONS_A_STEP = 4  # count as one step of a burst, which then covers whole rounds of acting and updating
MAX_WINDOW_S = 1.5  # a window ends without a burst if none is due by then, so that the panel keeps moving
MIN_BURST_S = 0.0003  # switching the probes costs this much, through the attribute caches that it empties
MAX_WINDOW_COST_S = 0.001  # beyond this, ending a window is work for each step, which fewer bursts would not save
JITTER = 0.5  # intervals vary by this share, so that bursts cannot keep step with periodic work
BACKLOG_INTERVAL = 1 / 3  # of the steps so far: the longest interval while the GPU is behind
RISING_INTERVAL = 1 / 2  # of the steps in which memory has risen, so that most of a rise is seen before it fills
PAUSE_STEPS = 4  # a single wait longer than this many steps is a pause, not the usual spread of a phase


class EndedStep(NamedTuple):
    """A step, an action or the time outside the loop, that lasted from the previous one's end until `end`."""

    stage: RowStage
    training: bool
    samples: int
    end: float


class Bursts:
    """Takes ended steps, switches the tracker's marking on and off, and aggregates windows as the GPU finishes them."""

    def __init__(
        self,
        tracker: PhaseTracker,
        read_memory: Callable[[], Memory],
        read_core_time: Callable[[], CoreTime | None],
        switch_detail: Callable[[bool], bool],
        generator: random.Random | None = None,
    ) -> None:
        """`read_memory` and `read_core_time` are called between two steps, at the end of each window.

        `switch_detail` switches the probes that only timing needs, and returns whether they are on.
        """
        self._tracker = tracker
        self._read_memory = read_memory
        self._read_core_time = read_core_time
        self._switch_detail = switch_detail
        self._random = generator or random.Random()  # the user's own generator must not move

        self.aggregator = Aggregator(tracker.since)
        self.step_start = tracker.since
        self.detail_off = False
        self.aggregating_s = 0.0
        self.finished = False

        self._window = StepWindow()
        self._unfinished: deque[StepWindow] = deque()  # the GPU has yet to reach their last event
        # Whether the GPU was, after each of the latest bursts of training. One alone may end just after a wait.
        self._behind_in_training: deque[bool] = deque(maxlen=2)
        self._stage: RowStage = "outside"
        self._steps_to_switch: float = 1  # until a burst begins or ends
        self._window_ends_by = 0.0
        self._burst_by = 0.0  # when the next burst begins at the latest, should the steps have become slower
        self._timed_steps: Counter[RowStage] = Counter()
        self._step_s: float | None = None  # a moving average, once at steady state
        self._steady_since: float | None = None
        self._cost_before_burst_s = 0.0
        self._step_cost_s = 0.0  # what timing a step cost in the latest burst
        self._cheap_stages: set[RowStage] = set()  # those whose steps were cheap to time in at least one burst
        self._window_cost_s = 0.0
        self._steps = 0
        self._rising_from: int | None = None  # the count of steps at which memory was first seen to rise
        self._core_time: CoreTime | None = None  # when the window began

    def begin(self) -> None:
        """Start the run's time, with marking on."""
        self._tracker.marks = []
        self._tracker.enter(OTHER)
        self.step_start = self._tracker.since
        self.aggregator = Aggregator(self._tracker.since)

    def add(self, stage: RowStage, training: bool, samples: int, end: float) -> None:
        """Take one ended step, and begin or end a burst if that is due."""
        self._append(stage, training, samples, end)
        acts_in_burst = stage == "acting" and self._tracker.marks is not None
        self._steps_to_switch -= 1 / ACTIONS_A_STEP if acts_in_burst else 1
        if stage != self._stage:
            self._stage = stage
            if self._lacks_first_steps() and self._tracker.marks is None:
                self._steps_to_switch = 0
        if self._steps_to_switch > 0 and end <= self._window_ends_by:
            return
        self._window_ends_by = end + MAX_WINDOW_S
        if self._tracker.events:
            self._tracker.events.follow_stream()  # a warm-up for CUDA graphs runs on another stream than the loop
        if self._tracker.marks is not None:
            if self._window.timings:
                self._end_burst(end)
        elif self._steps_to_switch <= 0 or end > self._burst_by:
            self._begin_burst()
        else:
            self._end_window()

    def add_untimed(self, stage: RowStage, samples: list[int], ends: list[float], pauses: list[list[Pause]]) -> None:
        """Take the steps that ended on the fast path. `pauses` has a list for each step, or is empty."""
        if not ends:
            return
        window = self._window
        first_row = window.rows
        for row, step_pauses in enumerate(pauses, first_row):
            if step_pauses:
                window.pauses[row] = step_pauses
        # The first of these steps began before the fast path did, so the tracker knows its pauses better.
        if tracked := self._tracker.take_pauses(ends[0]):
            window.pauses[first_row] = tracked
        starts = [self.step_start, *ends]
        window.extend(stage, samples, [end - start for start, end in zip(starts, ends)])
        self.step_start = ends[-1]
        self._steps_to_switch -= len(ends)

    def begin_turn(self, turn: int) -> None:
        """The next step to be added is a new model's first. Its steps are timed as those of a new run would be."""
        self._anchor_last_row()
        self._close_window()
        self._window.turn = turn
        self._steps_to_switch = 0
        self._timed_steps.clear()
        self._step_s = None
        self._steady_since = None

    def recount_as_rollout(self) -> None:
        """The next step to be added is the first update, and has shown that the steps before it were acting."""
        self._close_window()
        self._window.follows_rollout = True
        self._timed_steps.clear()

    def begin_second_rollout(self) -> None:
        """The next row to be added is the first acting since the updates on the first rollout."""
        self._close_window()
        self._window.begins_second_rollout = True

    def note_rising_memory(self) -> None:
        """Bring bursts closer together. Memory is read after each, and a quick rise could fill the GPU between two."""
        if self._rising_from is None:
            self._rising_from = self._steps

    def is_cheap(self, stage: RowStage) -> bool:
        """Whether timing a step of this stage has been seen to cost little, so that its first steps are all timed."""
        return stage in self._cheap_stages

    def until_next_burst(self) -> tuple[float, float]:
        """How many steps may pass without a call to `add`, and until when."""
        steps = self._steps_to_switch - 1 if self.detail_off else 0
        return steps, self._window_ends_by

    def finish(self, last: EndedStep | None, drained_at: float) -> None:
        """Aggregate all that remains. The user's code ended at the tracker's latest change of state.

        `drained_at` is when the GPU had finished the work that was queued by then.
        """
        tracker = self._tracker
        self.finished = True
        code_ended_at = tracker.since
        tracker.lone_mark = None
        if last:
            self._append(*last)
            # What the GPU still had to do when the loop ended was the steps' work.
            waited_s = sum(pause.seconds for pause in tracker.pauses if pause.state == SYNC)
            self._window.ends_at = last.end + waited_s + drained_at - code_ended_at
            tracker.pauses = [pause for pause in tracker.pauses if pause.state != SYNC]
        self._close_window()

        self._append("outside", False, 0, code_ended_at)
        self._window.ends_at = drained_at  # the wait for the steps' work must not count here again
        self._close_window()

        # A last row is stretched over whatever is left, so that the rows add up to the run's time.
        self._window.append("outside", False, 0, 1.0)
        self._window.ends_at = drained_at
        self._close_window()

        tracker.marks = None
        while self._unfinished:
            window = self._unfinished.popleft()
            if not _has_readable_events(window):
                window.timings.clear()
                window.anchors.clear()
            self._aggregate(window)

    def _append(self, stage: RowStage, training: bool, samples: int, end: float) -> None:
        tracker = self._tracker
        window = self._window
        window.append(stage, training, samples, end - self.step_start)
        if tracker.marks is not None or tracker.pauses:
            row = window.rows - 1
            pauses = tracker.take_pauses(end)
            marks = tracker.take_marks(self.step_start, end)
            if marks:
                steady = stage in STEADY_STAGES and self._step_s is not None
                window.timings[row] = Timing(marks, tracker.events, tracker.pause_s if steady else math.inf)
                self._timed_steps[stage] += 1
            elif pauses:
                window.pauses[row] = pauses
        if tracker.lone_mark:
            self._add_anchor(tracker.lone_mark, end)
            tracker.lone_mark = None
        self.step_start = end

    def _add_anchor(self, mark: Mark, step_end: float) -> None:
        tracker = self._tracker
        if mark.host < step_end or mark.stamp is None or tracker.events is None:
            return
        # A call between the step's end and the mark may have waited for the step's kernels.
        waits = [pause for pause in tracker.pauses if pause.state in (SYNC, TRANSFER) and pause.ended <= mark.host]
        host_end = step_end + sum(pause.seconds for pause in waits)
        self._window.anchors[self._window.rows - 1] = Anchor(mark.stamp, tracker.events, mark.host, host_end)

    def _anchor_last_row(self) -> None:
        """A burst that began within the latest step has not timed it, but its marks show when the GPU ended it."""
        window = self._window
        if not window.rows or window.rows - 1 in window.timings or window.rows - 1 in window.anchors:
            return
        for mark in self._tracker.marks or ():
            if mark.host >= self.step_start:
                self._add_anchor(mark, self.step_start)
                return

    def _close_window(self) -> None:
        window = self._window
        began = self._core_time
        self._core_time = self._read_core_time()
        window.core_time = _core_time_between(began, self._core_time)
        self._unfinished.append(window)
        self._window = StepWindow(turn=window.turn)

    def _aggregate(self, window: StepWindow) -> None:
        tracker = self._tracker
        self.aggregator.add(window, mark_cost_s=tracker.marking_s / max(1, tracker.marks_made))

    def _begin_burst(self) -> None:
        self._tracker.marks = []
        self._steps_to_switch = BURST_STEPS + 1  # the step under way has missed its first mark
        self.detail_off = False
        self._cost_before_burst_s = self._tracker.cost.seconds
        self._switch_detail(True)

    def _end_window(self) -> None:
        """Read the memory, and aggregate the windows that the GPU has finished."""
        thread_cpu = self._tracker.clock.thread_cpu
        began = thread_cpu()
        self._steps += self._window.rows
        self._window.memory = self._read_memory()
        self._close_window()
        while self._unfinished and self._unfinished[0].ready():
            self._aggregate(self._unfinished.popleft())
        cost_s = thread_cpu() - began
        self.aggregating_s += cost_s
        self._window_cost_s = min(cost_s, MAX_WINDOW_COST_S)

    def _end_burst(self, now: float) -> None:
        window = self._window
        probes_s = self._tracker.cost.seconds - self._cost_before_burst_s
        self._cost_before_burst_s = self._tracker.cost.seconds
        self._step_cost_s = probes_s / len(window.timings)
        if self._step_cost_s <= CHEAP_STEP_S:
            self._cheap_stages.add(self._stage)
        self._end_window()
        if self._stage == "training":
            self._behind_in_training.append(bool(self._unfinished))

        skipped = self._steps_to_skip(window, now)
        if skipped <= 1:  # marking stays on. Long steps are aggregated one by one, to reach the panel sooner
            one_by_one = self._step_s is None or self._step_s > 2 * LONG_STEP_S
            self._steps_to_switch = 1 if one_by_one else BURST_STEPS
            return
        self._steps_to_switch = skipped
        self._tracker.marks = None
        # While the GPU is behind, the probes cost nothing, and they must see where the host finally waits for it.
        # An evaluation may have let it catch up, but then it falls behind again as soon as training goes on.
        repays_switch = skipped > MIN_STEPS_WITHOUT_DETAIL or self._step_cost_s > CHEAP_STEP_S
        will_fall_behind = self._stage == "evaluation" and any(self._behind_in_training)
        if repays_switch and not self._unfinished and not will_fall_behind:
            self.detail_off = not self._switch_detail(False)

    def _steps_to_skip(self, window: StepWindow, now: float) -> int:
        """How many steps to leave untimed after this window, for its cost to fit the budget."""
        if self._stage not in STEADY_STAGES:
            return 0

        step_s = self._update_step_s(window)
        self._steady_since = self._steady_since or now
        can_time_all = step_s >= LONG_STEP_S and self._step_cost_s <= max(CHEAP_STEP_S, LONG_STEP_BUDGET * step_s)
        if self._lacks_first_steps() or can_time_all:
            return 0

        burst_s = max(BURST_STEPS, len(window.timings)) * self._step_cost_s + self._window_cost_s
        interval_s = _interval_s(cost_s=max(MIN_BURST_S, burst_s), elapsed_s=now - self._steady_since)
        self._burst_by = now + (1 + JITTER) * interval_s
        steps = interval_s / step_s - len(window.timings)
        if self._unfinished:  # the GPU is behind, so marking is free, and steps last far longer than the host can tell
            steps = min(steps, BACKLOG_INTERVAL * self._steps)
        if self._rising_from is not None:
            steps = min(steps, RISING_INTERVAL * max(FIRST_STEPS, self._steps - self._rising_from))
        return round(steps * self._random.uniform(1 - JITTER, 1 + JITTER))

    def _lacks_first_steps(self) -> bool:
        """Whether too few steps of the present stage have been timed to go by the budget."""
        wanted = FIRST_STEPS if self.is_cheap(self._stage) else BURST_STEPS
        return self._timed_steps[self._stage] < wanted

    def _update_step_s(self, window: StepWindow) -> float:
        step_s = sum(window.host_s) / window.rows
        if self._step_s:
            step_s = (step_s + self._step_s) / 2
        self._step_s = step_s
        self._tracker.pause_s = max(MIN_PAUSE_S, PAUSE_STEPS * step_s)
        return step_s


def _interval_s(cost_s: float, elapsed_s: float) -> float:
    """The time from one burst to the next, for bursts that cost `cost_s`."""
    early_s = max(cost_s / EARLY_BUDGET, EARLY_INTERVAL * elapsed_s)
    return min(cost_s / BUDGET, early_s)


def _core_time_between(began: CoreTime | None, ended: CoreTime | None) -> CoreTime | None:
    if not began or not ended:
        return None
    cpu_s, queued_s = (after - before for before, after in zip(began, ended))
    changed_threads = cpu_s < 0 or queued_s < 0
    return None if changed_threads else (cpu_s, queued_s)


def _has_readable_events(window: StepWindow) -> bool:
    try:
        return window.ready()
    except RuntimeError:  # after a CUDA error no event can be read, but the counts still hold
        return False
