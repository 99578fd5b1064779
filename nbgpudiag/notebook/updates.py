"""Refreshing the panel from a thread, as often as the training can afford."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from time import monotonic, thread_time

from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.present.summary import UNDECIDED
from nbgpudiag.record.results import Finding, Report

# This thread holds the GIL while it works, so its CPU time is lost to training. The aim is 0.3 % in all; the
# kernel's own thread, which sends our messages, takes the rest.
BUDGET = 0.002
EAGER_S, EAGER_BUDGET = 5.0, 0.01  # at first someone is waiting for the verdict
SHORTEST_PAUSE_S = 0.5
POLL_S = 0.3  # on a kernel where somebody has to look for a click on Stop
FULL_EVERY = 4  # the other updates move only the figures and the charts


class Updates(threading.Thread):
    """Calls `draw(report, full)` until ended. If that fails, the record gets a note and the updates cease."""

    def __init__(
        self, recorder: Recorder, draw: Callable[[Report, bool], None], poll: Callable[[], None] | None
    ) -> None:
        super().__init__(name="nbgpudiag-panel", daemon=True)
        self._recorder, self._draw, self._poll, self.ended = recorder, draw, poll, threading.Event()
        self.cost_s = 0.0

    def _pause(self, seconds: float) -> bool:
        """False once ended."""
        until = monotonic() + seconds
        while self._poll and monotonic() + POLL_S < until and not self.ended.wait(POLL_S):
            self._poll()
        return not self.ended.wait(until - monotonic())

    def run(self) -> None:
        began, pause_s, count = monotonic(), SHORTEST_PAUSE_S, 0
        costs: deque[float] = deque(maxlen=FULL_EVERY)
        findings: tuple[Finding, ...] = ()
        try:
            while self._pause(pause_s):
                before, eager, full = thread_time(), monotonic() - began < EAGER_S, count % FULL_EVERY == 1
                record = self._recorder.snapshot()
                if full or eager or not findings or findings[0].id in UNDECIDED:
                    findings = tuple(diagnose(record))
                if not self.ended.is_set():
                    self._draw(Report(record, findings), full)
                self.cost_s = thread_time()
                costs.append(self.cost_s - before)
                pause_s = max(SHORTEST_PAUSE_S, sum(costs) / len(costs) / (EAGER_BUDGET if eager else BUDGET))
                count += 1
        except Exception as error:
            if not self.ended.is_set():
                self._recorder.note(f"The live panel stopped updating ({type(error).__name__}: {error}).")
