"""Refreshing the panel from a thread, as often as the training can afford."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from time import monotonic, thread_time
from typing import Protocol

from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.errors import describe_error
from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.present.summary import is_inconclusive
from nbgpudiag.record.results import Finding, Report

# The share of the time that updates may take. The thread holds the GIL while it works, so its CPU time is lost to
# training. The aim is 0.3 % in all; the kernel's own thread, which sends our messages, takes the rest.
BUDGET = 0.002
# For the first seconds someone is waiting for the verdict, so updates may take more.
EAGER_S = 3.0
EAGER_BUDGET = 0.01
SHORTEST_PAUSE_S = 0.5  # figures that change faster cannot be read
# One costly update, as when a garbage collection falls into it, must not hold the panel still for minutes.
LONGEST_PAUSE_S = 30.0
LONGEST_PAUSE_SHARE = 0.5  # of the run so far
STALE_VERDICT_RATIO = 2  # a verdict is renewed once the run is this many times as long, whatever the kind of update
POLL_S = 0.3  # between looks for a click on Stop, on a kernel that needs polling
FULL_EVERY = 4  # updates, from the second one on; the others move only the figures and the charts
JOIN_TIMEOUT_S = 5  # a stuck update must not hold up the report


class DrawReport(Protocol):
    """Shows a report. A `full` update also redraws the details and the static view."""

    def __call__(self, report: Report, *, full: bool) -> None: ...


class UpdateThread(threading.Thread):
    """Draws the recorder's snapshots until it is ended, and calls `poll`, if given, in between.

    If an update fails, the record gets a note and the updates cease.
    """

    def __init__(self, recorder: Recorder, draw: DrawReport, poll: Callable[[], None] | None) -> None:
        super().__init__(name="nbgpudiag-panel", daemon=True)
        self.cost_s = 0.0  # this thread's CPU time so far
        self._recorder = recorder
        self._draw = draw
        self._poll = poll
        self._ended = threading.Event()
        self._diagnosed_at_s = 0.0
        self._findings: tuple[Finding, ...] = ()

    def request_end(self) -> None:
        """Ask the thread to end, without waiting for an update that is under way."""
        self._ended.set()

    def end_and_wait(self) -> None:
        """End the thread, and wait up to `JOIN_TIMEOUT_S` for an update that is under way."""
        if self.is_alive() and self is not threading.current_thread():
            self.request_end()
            self.join(JOIN_TIMEOUT_S)

    def run(self) -> None:
        try:
            self._update_until_ended()
        except Exception as error:
            if not self._ended.is_set():
                self._recorder.note(f"The live panel stopped updating ({describe_error(error)}).")

    def _update_until_ended(self) -> None:
        began = monotonic()
        pause_s = SHORTEST_PAUSE_S
        count = 0
        recent_costs_s: deque[float] = deque(maxlen=FULL_EVERY)  # so that their mean includes one full update
        while self._pause(pause_s):
            cost_before_s = thread_time()
            is_eager = monotonic() - began < EAGER_S
            is_full = count % FULL_EVERY == 1
            self._update(full=is_full, is_eager=is_eager)
            count += 1

            self.cost_s = thread_time()
            recent_costs_s.append(self.cost_s - cost_before_s)
            mean_cost_s = sum(recent_costs_s) / len(recent_costs_s)
            budget = EAGER_BUDGET if is_eager else BUDGET
            longest_s = min(LONGEST_PAUSE_S, LONGEST_PAUSE_SHARE * (monotonic() - began))
            pause_s = max(SHORTEST_PAUSE_S, min(mean_cost_s / budget, longest_s))

    def _update(self, *, full: bool, is_eager: bool) -> None:
        record = self._recorder.snapshot()
        lacks_verdict = not self._findings or is_inconclusive(self._findings[0])
        is_stale = record.wall_s >= STALE_VERDICT_RATIO * self._diagnosed_at_s
        if full or is_eager or lacks_verdict or is_stale:
            self._diagnosed_at_s = record.wall_s
            self._findings = tuple(diagnose(record))
        if not self._ended.is_set():
            self._draw(Report(record, self._findings), full=full)

    def _pause(self, seconds: float) -> bool:
        """Wait, polling meanwhile. Returns False as soon as the thread is ended."""
        until = monotonic() + seconds
        while self._poll and monotonic() + POLL_S < until:
            if self._ended.wait(POLL_S):
                return False
            self._poll()
        return not self._ended.wait(until - monotonic())
