"""Which phase the training thread is in. In a timed step, every change leaves a mark."""

from __future__ import annotations

from itertools import pairwise
from time import perf_counter, thread_time
from typing import NamedTuple

from nbgpudiag.measure.timing.cuda_events import Events, Stamp
from nbgpudiag.record.model import PHASES
from nbgpudiag.runtime.user_code import Line

DATA, TRANSFER, FORWARD, BACKWARD, OPTIMIZER, SYNC, OTHER, COMMUNICATION = PHASES
# Finer states, settled into phases once it is known what followed them.
AFTER_FORWARD, AFTER_BACKWARD, INFERRED, ZERO_GRAD = "after forward", "after backward", "inferred", "zero grad"
CRUISING = "cruising"  # between bursts, anywhere but in a fetch or a backward pass
USUAL_PHASE = {CRUISING: OTHER, AFTER_FORWARD: OTHER, AFTER_BACKWARD: OTHER, INFERRED: FORWARD, ZERO_GRAD: OPTIMIZER}

# Hundreds of .item() calls in a step keep the GPU's queue empty, so the host's clock serves for the later ones.
MAX_CALL_EVENTS = 48
MAX_MARK_S = 0.0001  # a mark that took longer lost its core or the GIL, which is not its cost
MAX_MARKS = 20_000  # bounds memory where no step ever ends


class Invocation(NamedTuple):
    """A copy or a synchronizing call."""

    line: Line | None
    name: str
    bytes: int = 0
    pageable: bool = False


class Mark(NamedTuple):
    state: str
    host: float
    cpu: float
    stamp: Stamp | None
    call: Invocation | None


class Pause(NamedTuple):
    ended: float
    state: str
    seconds: float


class PhaseTracker:
    """`marks` is a list while steps are being timed, and None between bursts, when only long pauses are noted."""

    def __init__(self) -> None:
        self.state, self.since = OTHER, perf_counter()
        self.marks: list[Mark] | None = None
        self.pauses: list[Pause] = []
        self.pause_s = 0.002
        self.events: Events | None = None
        self.marking_s, self.marked = 0.0, 0

    def enter(self, state: str, call: Invocation | None = None) -> str:
        """Change state, and return the one before."""
        now, previous = perf_counter(), self.state
        if now - self.since > self.pause_s:
            self._pause(Pause(now, previous, now - self.since))
        self.state, self.since = state, now
        if (marks := self.marks) is not None:
            brief = len(marks) > MAX_CALL_EVENTS and (call or previous in (SYNC, TRANSFER))
            stamp = self.events.stamp(now) if self.events and not brief else None
            marks.append(Mark(state, now, thread_time(), stamp, call))
            if len(marks) > MAX_MARKS:
                self.pauses = [Pause(now, mark.state, end.host - mark.host) for mark, end in pairwise(marks)]
                self.marks, self.pause_s = None, 0.0
            self.marking_s += min(perf_counter() - now, MAX_MARK_S)
            self.marked += 1
        return previous

    @property
    def card(self) -> int | None:
        return self.events.index if self.events else None

    def use(self, events: Events | None) -> None:
        """Change cards. Events of two cards cannot be compared, so the step under way keeps its host times only."""
        self.events = events
        if self.marks:
            self.marks = [mark._replace(stamp=None) for mark in self.marks]

    def _pause(self, pause: Pause) -> None:
        self.pauses.append(pause)
        if len(self.pauses) > MAX_MARKS:
            states = {p.state for p in self.pauses}
            self.pauses = [Pause(pause.ended, s, sum(p.seconds for p in self.pauses if p.state == s)) for s in states]

    def take_pauses(self, until: float) -> list[Pause]:
        taken = [pause for pause in self.pauses if pause.ended <= until]
        del self.pauses[: len(taken)]
        return taken

    def take_marks(self, start: float, end: float) -> list[Mark] | None:
        """The marks from `start` to `end` inclusive, or None if marking began later than that."""
        marks = self.marks or []
        count = len(marks)
        while count and marks[count - 1].host > end:
            count -= 1
        taken = marks[:count]
        del marks[: max(0, count - 1)]
        return taken if count > 1 and taken[0].host <= start else None
