"""`run.profile_layers()`: a few steps of the cell again, in the sandbox, measured by layer."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.rules.shared_gpu import shared_gpu
from nbgpudiag.diagnose.rules.throttled import throttled
from nbgpudiag.measure.layers import profiler
from nbgpudiag.measure.layers.arithmetic import dispatcher_restored
from nbgpudiag.measure.layers.matrix_work import with_matrix_work
from nbgpudiag.measure.layers.summary import summarize
from nbgpudiag.measure.layers.timeline import Stopwatch
from nbgpudiag.record.layers import LayerProfile
from nbgpudiag.record.model import Record
from nbgpudiag.record.totals import steady, whole
from nbgpudiag.record.units import duration
from nbgpudiag.sandbox.deadline import Deadline, Watcher
from nbgpudiag.sandbox.exceptions import Refused
from nbgpudiag.sandbox.rerun import Rerun
from nbgpudiag.sandbox.sandbox import obstacle
from nbgpudiag.whatif import time_limit
from nbgpudiag.whatif.changes.uncompiled import can_run_eagerly, is_compiled
from nbgpudiag.whatif.single_rerun import run_task
from nbgpudiag.whatif.start import Start

MEASURING_COST = 3  # a measured step against a plain one, in a model of tiny layers
RATES_S = 5.0  # for timing large products in each precision, with the loading of their kernels

_RAN_EAGERLY = "The model was run without torch.compile, which merges layers. Your compiled step may be quicker."
_CANNOT_RUN_EAGERLY = "A compiled model can be measured by layer from PyTorch 2.6. Run the cell without torch.compile."
_NO_MODULES = "Nothing could be measured by layer: the loop calls no nn.Module."


@dataclass(frozen=True)
class _ProfiledRerun:
    """A task for `Sandbox.run`. It returns the profile, or else the rerun's record."""

    roles: list[profiler.Role]
    device: str
    trains: bool
    no_rate_reason: str | None

    def __call__(self, rerun: Rerun) -> LayerProfile | Record:
        device = torch.device(self.device)
        steps = profiler.LayerProfiler(self.roles, device, self.trains)
        with ExitStack() as stack:
            stack.enter_context(dispatcher_restored())
            if can_run_eagerly():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            steps.tracker.install(rerun.patches, stack)
            stack.callback(steps.end_step)
            record = rerun.run(steps.on_step)
        if not steps.by_layer:
            return record
        stopwatch = Stopwatch(device)
        arithmetic = [step.arithmetic.read() for step in steps.counted]
        profile = summarize(steps, arithmetic, stopwatch, rerun.namespace)
        return with_matrix_work(profile, arithmetic, stopwatch, self.no_rate_reason)


def limit_s(record: Record, start: Start) -> float:
    """Return the time limit for measuring the layers."""
    steps = MEASURING_COST * (len(_plan(record)) + 1)
    return RATES_S + time_limit.for_reruns(record, start, reruns=1, steps=steps)


def refusal(record: Record, start: Start | None) -> str | None:
    """Say why the layers cannot be measured, as far as that is known without trying."""
    if record.member:
        return "Several ranks cannot be rerun safely. Profile the cell in one process to see its layers."
    if reason := obstacle(start):
        return reason
    if not record.on_gpu and record.model.device not in (None, "cpu"):
        return f"Layers can be timed on a CUDA GPU or on the CPU, and this model is on {record.model.device}."
    if is_compiled(record) and not can_run_eagerly():
        return _CANNOT_RUN_EAGERLY
    return None


def profile_layers(record: Record, start: Start | None, watcher: Watcher) -> LayerProfile:
    """Measure a few steps by layer. Raises `Refused` with the reason if that cannot be done."""
    if reason := refusal(record, start):
        raise Refused(reason)
    assert start
    trains = any(record.steps.training)
    task = _ProfiledRerun(_plan(record), record.model.device or "cpu", trains, _why_no_rate(record))
    deadline = Deadline(limit_s(record, start), watcher)
    deadline.status = "Measuring layers"
    too_slow = f"The layers could not be measured within {duration(deadline.seconds)}."
    result = run_task(task, record, start, deadline, stopped="Measuring the layers was stopped.", too_slow=too_slow)
    if isinstance(result, Record):
        too_short = f"has too few steps; it needs {profiler.FEWEST_STEPS}"
        cause = f"failed ({result.error})" if result.outcome == "failed" else too_short
        raise Refused(f"Nothing could be measured by layer: the cell {cause}.")
    if not result.layers:
        raise Refused(_NO_MODULES)
    if is_compiled(record):
        result = replace(result, notes=(_RAN_EAGERLY, *result.notes))
    return result


def _plan(record: Record) -> list[profiler.Role]:
    step_s = steady(record).step_s or whole(record).step_s or record.wall_s
    return profiler.plan(step_s, sum(record.steps.training) or whole(record).steps)


def _why_no_rate(record: Record) -> str | None:
    context = Context(record)
    if shared_gpu(context):
        return "Another process uses this GPU, so a matrix product would not show what it can do."
    if throttled(context):
        return "Heat or a power limit slows this GPU, so a matrix product would not show what it can do."
    return None
