"""The source of time for steps and phases. It is passed in, so that tests can supply a fake one."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple


class Clock(NamedTuple):
    """Two functions that give seconds, each from an arbitrary origin."""

    now: Callable[[], float]
    thread_cpu: Callable[[], float]  # the CPU time of the calling thread


SYSTEM_CLOCK = Clock(time.perf_counter, time.thread_time)
