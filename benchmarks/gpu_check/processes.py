"""Waiting for a process that may hang."""

import os
import signal
from contextlib import suppress

import psutil


def wait_or_kill(pid, limit_s):
    """Return the exit status of a child that leads a process group, or None if it had to be killed.

    Whatever it started ends with it, also if this process is interrupted.
    """
    process = psutil.Process(pid)
    try:
        return int(process.wait(max(0, limit_s)))
    except psutil.TimeoutExpired:
        return None
    finally:
        _kill_family(process)


def _kill_family(process):
    family = []
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]  # some have groups of their own
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # orphans are nobody's children
    psutil.wait_procs(family[:1], timeout=5)  # the card's memory is free only then
