"""Waiting for conditions, so that a test's result does not depend on the machine's speed or load."""

import threading
import time

from nbgpudiag.measure.recorder import Recorder

PATIENCE_S = 120  # only a failing test waits this long


def wait_until(condition, meanwhile=lambda: time.sleep(0.01)):
    """Call `meanwhile` again and again until `condition()` holds."""
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        meanwhile()


def record_so_far():
    """The record of the run that is under way."""
    return Recorder.active().snapshot()


def repeat_until_sampled(action, source):
    """Call `action` again and again until the run under way has a stack sample of the line `source`."""

    def is_sampled():
        return any(sample.location and sample.location.source == source for sample in record_so_far().samples)

    wait_until(is_sampled, meanwhile=action)


def join_profiler_threads():
    """A run waits only briefly for its NVML thread, which on a busy machine may therefore end a little later."""
    for thread in threading.enumerate():
        if "nbgpudiag" in thread.name:
            thread.join(PATIENCE_S)
