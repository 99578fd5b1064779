"""Printing warnings about memory while a run has no panel, since a process that is killed gives no report."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from time import thread_time

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.memory_forecast import Holder, soonest_forecast
from nbgpudiag.diagnose.rules.memory_growth import describe_forecast
from nbgpudiag.diagnose.rules.memory_limit import memory_limit
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Finding

SHORTEST_PAUSE_S = 2.0  # in a long run, free memory is not read more often than this
BUDGET = 0.001  # the share of the time that checks may take. They hold the GIL, so it is lost to training
# Printed text cannot be taken back, so a warning waits until the time left is at most this many times as long as memory
# has been seen to rise. That leaves a cache time to level off, and delays a warning by a thousandth of the time left.
MAX_EXTRAPOLATION = 1000
REPEAT_RATIO = 0.25  # a warning is repeated when the time left has fallen to this share, so only a few times
JOIN_TIMEOUT_S = 1.0  # a blocked stream must not hold up the report


def _print_to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class MemoryWarner:
    """Checks a run's snapshots on a thread, from `start` until `stop`, and passes each warning to `write`."""

    def __init__(self, snapshot: Callable[[], Record], write: Callable[[str], None] = _print_to_stderr) -> None:
        self._snapshot = snapshot
        self._write = write
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="nbgpudiag-warnings", daemon=True)
        self._warned_left_s: dict[Holder, float] = {}
        self._has_warned_of_limit = False

    def start(self) -> None:
        with suppress(RuntimeError):  # the system allows no more threads, and the report will still say it
            self._thread.start()

    def stop(self) -> None:
        if self._thread.is_alive():  # not so in a forked child
            self._stopping.set()
            self._thread.join(JOIN_TIMEOUT_S)

    def check(self) -> None:
        """Write the warnings that are new, or have become much more urgent."""
        record = self._snapshot()
        context = Context(record)
        forecast = soonest_forecast(context)
        if forecast and forecast.left_s <= MAX_EXTRAPOLATION * forecast.rise.seconds:
            warned_left_s = self._warned_left_s.get(forecast.holder, math.inf)
            if forecast.left_s < REPEAT_RATIO * warned_left_s:
                self._warned_left_s[forecast.holder] = forecast.left_s
                self._write(_format(describe_forecast(record, forecast)))
        if not self._has_warned_of_limit and (finding := memory_limit(context)):
            self._has_warned_of_limit = True
            self._write(_format(finding))

    def _run(self) -> None:
        pause_s = SHORTEST_PAUSE_S
        while not self._stopping.wait(pause_s):
            began_s = thread_time()
            with suppress(Exception):  # the report applies the same rules, and names one that fails
                self.check()
            pause_s = max(SHORTEST_PAUSE_S, (thread_time() - began_s) / BUDGET)


def _format(finding: Finding) -> str:
    """It begins on a new line, as a progress bar may have left one open."""
    lines = [f"\nnbgpudiag: {finding.title}"]
    if finding.location:
        lines.append(f"{finding.location}:  {finding.location.source.strip()}")
    return "\n  ".join([*lines, finding.evidence, finding.advice])
