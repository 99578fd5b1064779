"""A measurement that needs one unchanged rerun of the cell, such as a trace or a profile by layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from nbgpudiag.record.model import Record
from nbgpudiag.sandbox.deadline import Deadline
from nbgpudiag.sandbox.effects.file_overlay import FileView
from nbgpudiag.sandbox.exceptions import Crashed, OutOfTime, Refused, StoppedByUser
from nbgpudiag.sandbox.rerun import Rerun
from nbgpudiag.sandbox.sandbox import Sandbox
from nbgpudiag.whatif import failures
from nbgpudiag.whatif.start import Start

T = TypeVar("T")


def run_task(
    task: Callable[[Rerun], T | Record],
    record: Record,
    start: Start,
    deadline: Deadline,
    *,
    stopped: str,
    too_slow: str,
) -> T | Record:
    """Run a task in a sandbox of its own. The task returns its result, or the rerun's record if it has none.

    Raises Refused if the rerun is cut short: with the message `stopped` after Stop, and `too_slow` at the deadline.
    """
    try:
        with Sandbox(record, start, deadline) as sandbox:
            return _run_with_retries(task, sandbox)
    except StoppedByUser:
        raise Refused(stopped) from None
    except OutOfTime:
        raise Refused(too_slow) from None
    except Crashed as error:
        raise Refused(failures.reason_for(error, deadline.seconds)) from None


def _run_with_retries(task: Callable[[Rerun], T | Record], sandbox: Sandbox) -> T | Record:
    """Run the task, and again with more room or without the profiled run's files where that may help."""
    result = sandbox.run(task, FileView())
    if isinstance(result, Record) and failures.is_out_of_gpu_memory(result.failure) and sandbox.make_room():
        result = sandbox.run(task, FileView())
    if isinstance(result, Record) and not result.steps.training:  # it may have resumed from the run's last checkpoint
        result = sandbox.run(task, FileView(hide_after=sandbox.start.time))
    return result
