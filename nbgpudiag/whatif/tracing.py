"""`run.trace()`: a few steps of the cell again, in the sandbox and under `torch.profiler`."""

from __future__ import annotations

from dataclasses import dataclass

from nbgpudiag.record.kernels import Kernels
from nbgpudiag.record.model import Record
from nbgpudiag.record.totals import whole
from nbgpudiag.record.units import duration
from nbgpudiag.runtime.halt import Halt
from nbgpudiag.sandbox.deadline import Deadline, Watcher
from nbgpudiag.sandbox.exceptions import Refused
from nbgpudiag.sandbox.rerun import Rerun
from nbgpudiag.sandbox.sandbox import obstacle
from nbgpudiag.traces.capture import Capture, profiler_is_on
from nbgpudiag.whatif import time_limit
from nbgpudiag.whatif.single_rerun import run_task
from nbgpudiag.whatif.start import Start

MAX_STEPS = 200  # a trace grows with each step, and is written and read back whole
WARM_UP_STEPS = 2  # cuDNN's choice of algorithms and the allocator's growth are over by then
OTHER_STEPS = 3  # the first, CUPTI's own warm-up, and one whose start ends the last that is traced
TRACING_COST = 4  # a traced step, with its share of writing and reading the trace, against a plain one
PROFILER_START_S = 15.0  # its first start imports PyTorch's compiler, and CUPTI has been seen to stall for 5 s
_OTHER_PROFILER = "torch.profiler is already on, and starting it again would empty its trace. Stop that one first."


@dataclass(frozen=True)
class _TracedRerun:
    """A task for `Sandbox.run`. It returns the summary and the gzipped trace, or else the rerun's record."""

    steps: int
    warm_up_steps: int
    trains: bool
    on_gpu: bool

    def __call__(self, rerun: Rerun) -> tuple[Kernels, bytes] | Record:
        capture = Capture(self.on_gpu)
        turns = 0
        meets_another = False

        def on_step(training: bool, samples: int) -> None:
            nonlocal turns, meets_another
            meets_another = turns <= self.warm_up_steps and profiler_is_on()
            if not meets_another and (training == self.trains or turns > self.warm_up_steps):
                if turns >= self.warm_up_steps:
                    capture.turn()
                turns += 1
            if meets_another or capture.steps == self.steps:
                capture.stop()
                raise Halt

        with capture:
            record = rerun.run(on_step)
            if meets_another:
                raise Refused(_OTHER_PROFILER)
            return capture.finish() if capture.steps else record


def limit_s(record: Record, start: Start, steps: int) -> float:
    """Return the time limit for tracing this many steps."""
    plain_steps = WARM_UP_STEPS + OTHER_STEPS + TRACING_COST * steps
    return PROFILER_START_S + time_limit.for_reruns(record, start, reruns=1, steps=plain_steps)


def trace(record: Record, start: Start | None, watcher: Watcher, steps: int) -> tuple[Kernels, bytes]:
    """Return the summary of these steps and their gzipped trace. Raises `Refused` if they cannot be traced."""
    if type(steps) is not int or not 1 <= steps <= MAX_STEPS:
        raise ValueError(f"steps must be a whole number from 1 to {MAX_STEPS}, not {steps!r}.")
    if record.member:
        raise Refused("Several ranks cannot be rerun safely. Trace them with torch.profiler, and load its folder.")
    if reason := obstacle(start):
        raise Refused(reason)
    if profiler_is_on():
        raise Refused(_OTHER_PROFILER)
    assert start
    trains = any(record.steps.training)
    available = sum(record.steps.training) if trains else whole(record).steps
    spare_steps = max(0, available - steps - OTHER_STEPS)
    task = _TracedRerun(steps, min(WARM_UP_STEPS, spare_steps), trains, record.on_gpu)
    deadline = Deadline(limit_s(record, start, steps), watcher)
    deadline.status = "Tracing kernels"
    too_slow = f"The trace did not finish within {duration(deadline.seconds)}. Trace fewer steps."
    result = run_task(task, record, start, deadline, stopped="The trace was stopped.", too_slow=too_slow)
    if isinstance(result, Record):
        cause = f"failed ({result.error})" if result.outcome == "failed" else "has too few steps; it needs four"
        raise Refused(f"Nothing could be traced: the cell {cause}.")
    return result
