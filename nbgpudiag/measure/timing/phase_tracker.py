"""The state machine that knows which phase the training thread is in."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from nbgpudiag.measure.timing.clock import Clock
from nbgpudiag.measure.timing.cuda_events import EventTimer, Stamp
from nbgpudiag.record.model import PHASES
from nbgpudiag.runtime.cost_meter import CostMeter
from nbgpudiag.runtime.user_code import Line

# A state is a phase, or one of the finer states below.
DATA, TRANSFER, FORWARD, BACKWARD, OPTIMIZER, SYNC, OTHER, COMMUNICATION = PHASES
AFTER_FORWARD = "after forward"  # the loss, or the user's own code: what follows tells which
AFTER_BACKWARD = "after backward"  # gradient clipping, or the user's own code
INFERRED = "inferred"  # among module calls that leave no marks: repeats, or the children of a direct `forward()`
ZERO_GRAD = "zero grad"
FAST_PATH = "fast path"  # on the fast path, anywhere but in a fetch or a backward pass

# The phase that a finer state counts as, where nothing more is known.
USUAL_PHASE = {
    AFTER_FORWARD: OTHER,
    AFTER_BACKWARD: OTHER,
    INFERRED: FORWARD,
    ZERO_GRAD: OPTIMIZER,
    FAST_PATH: OTHER,
}

# Hundreds of .item() calls in a step keep the GPU's queue empty, so the host's clock serves for the later ones.
MAX_CALL_EVENTS = 48
MAX_MARK_S = 0.0001  # a mark that took longer lost its core or the GIL, which is not its cost
MAX_MARKS = 20_000  # bounds memory where no step ever ends
MIN_PAUSE_S = 0.002  # the scheduler alone causes shorter delays


class Invocation(NamedTuple):
    """One call that copies to the GPU or synchronizes with it."""

    line: Line | None
    name: str
    bytes: int = 0
    pageable: bool = False
    non_blocking: bool | None = None  # of a copy to the GPU


@dataclass(slots=True)
class RepeatedCalls:
    """Calls from one site, between two marks, that left no marks of their own. Only the first of them are timed."""

    state: str
    call: Invocation
    after_mark: int  # how many marks had been made
    count: int = 0
    timed_s: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """The median stands for the untimed calls, since one that lost its core would be multiplied in a mean."""
        untimed = self.count - len(self.timed_s)
        return sum(self.timed_s) + untimed * median(self.timed_s or [0.0])


class Mark(NamedTuple):
    """The moment at which a timed step entered a state."""

    state: str
    host: float  # the host's clock
    cpu: float  # the thread's CPU time
    stamp: Stamp | None
    call: Invocation | None
    repeats: tuple[RepeatedCalls, ...] = ()  # until the next mark


class Pause(NamedTuple):
    """An unusually long stay in one state. Pauses are noted in every step, timed or not."""

    ended: float
    state: str
    seconds: float


class PhaseTracker:
    """Holds the current state. While steps are being timed, every change of state also leaves a `Mark`."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._now = clock.now
        self._thread_cpu = clock.thread_cpu
        self.state = OTHER
        self.since = clock.now()  # when the state was entered
        self.marks: list[Mark] | None = None  # None between bursts
        self.lone_mark: Mark | None = None  # made between bursts, where the stage may change
        self.pauses: list[Pause] = []
        self.pause_s = MIN_PAUSE_S  # a longer stay is a pause
        self.events: EventTimer | None = None
        self._after_repeat: Mark | None = None  # becomes a mark if no further repeated module call follows
        self.step = 0  # rises whenever one opens
        self.cost = CostMeter(clock.now)  # of all probes
        self.marks_made = 0
        self.marking_s = 0.0  # what making them cost

    @property
    def gpu_index(self) -> int | None:
        """The GPU whose events time the phases, if any."""
        return self.events.index if self.events else None

    def enter(self, state: str, call: Invocation | None = None) -> str:
        """Change state, and return the previous one."""
        if self._after_repeat:
            self._leave_inferred(self._after_repeat)
        marks = self.marks
        # Reading the CPU clock ends a turn on the core that is used up. It comes first, so that the wait for the next
        # turn counts in the state that used it up. Otherwise the brief states after long ones would get all of it.
        cpu_s = 0.0 if marks is None else self._thread_cpu()
        now = self._now()
        previous = self.state
        if now - self.since > self.pause_s:
            self._add_pause(Pause(now, previous, now - self.since))
        self.state = state
        self.since = now
        if marks is None:
            return previous

        stamp = None
        borders_call = call is not None or previous in (SYNC, TRANSFER)
        if self.events and not (borders_call and len(marks) > MAX_CALL_EVENTS):
            stamp = self.events.stamp(now)
        marks.append(Mark(state, now, cpu_s, stamp, call))
        if len(marks) > MAX_MARKS:
            self._keep_pauses_only(marks, now)
        self.marking_s += min(self._now() - now, MAX_MARK_S)
        self.marks_made += 1
        return previous

    def before_repeat(self) -> None:
        """One of many module calls in quick succession begins. Together they leave two marks."""
        unused = self._after_repeat
        self._after_repeat = None
        if unused and unused.stamp and self.events:
            self.events.discard(unused.stamp)
        if self.state != INFERRED:
            self.enter(INFERRED)

    def after_repeat(self) -> float:
        """That call has returned. Returns the time."""
        now = self._now()
        stamp = self.events.stamp(now) if self.events and self.marks else None
        self._after_repeat = Mark(AFTER_FORWARD, now, 0.0, stamp, None)
        return now

    def count_calls(self, state: str, call: Invocation) -> RepeatedCalls:
        """Start a count of calls that are like `call`, and lie after the latest mark."""
        repeats = RepeatedCalls(state, call, after_mark=self.marks_made)
        if marks := self.marks:
            marks[-1] = marks[-1]._replace(repeats=(*marks[-1].repeats, repeats))
        return repeats

    def mark_once(self) -> None:
        """Between bursts, record one event, from which the GPU's progress at this moment can be read later."""
        if self.marks is None and self.events:
            now = self._now()
            self.lone_mark = Mark(self.state, now, 0.0, self.events.stamp(now), None)

    def use(self, events: EventTimer | None) -> None:
        """Change GPUs. Events of two GPUs cannot be compared, so the step under way keeps its host times only."""
        self.events = events
        self.lone_mark = None
        self._after_repeat = None
        if self.marks:
            self.marks = [mark._replace(stamp=None) for mark in self.marks]

    def take_pauses(self, until: float) -> list[Pause]:
        """Remove and return the pauses that had ended by `until`."""
        taken = [pause for pause in self.pauses if pause.ended <= until]
        del self.pauses[: len(taken)]
        return taken

    def take_marks(self, start: float, end: float) -> list[Mark] | None:
        """The marks from `start` to `end` inclusive, or None if marking began after `start`.

        The last of them stays here too, since it is also the next step's first.
        """
        marks = self.marks or []
        count = len(marks)
        while count and marks[count - 1].host > end:
            count -= 1
        taken = marks[:count]
        del marks[: max(0, count - 1)]
        if count < 2 or taken[0].host > start:
            return None
        return taken

    def _leave_inferred(self, mark: Mark) -> None:
        """Make up for the change of state at the end of the last repeated module call."""
        self._after_repeat = None
        if self.marks:
            self.marks.append(mark._replace(cpu=self.marks[-1].cpu + mark.host - self.since))
            self.marks_made += 1
        self.state = mark.state
        self.since = mark.host

    def _keep_pauses_only(self, marks: list[Mark], now: float) -> None:
        """Stop marking a step that does not end, and count every stay as a pause: those can be added up."""
        self.pauses = [Pause(now, mark.state, end.host - mark.host) for mark, end in pairwise(marks)]
        self.marks = None
        self.pause_s = 0.0

    def _add_pause(self, pause: Pause) -> None:
        self.pauses.append(pause)
        if len(self.pauses) <= MAX_MARKS:
            return
        seconds_by_state: dict[str, float] = defaultdict(float)
        for earlier in self.pauses:
            seconds_by_state[earlier.state] += earlier.seconds
        self.pauses = [Pause(pause.ended, state, seconds) for state, seconds in seconds_by_state.items()]
