"""Records that the ordinary rules cannot judge, and the one verdict that each gets instead.

The released id `too-short` stands for every run that has steps but cannot be judged: too few steps, an unsupported
device, and a trace without kernels.
"""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.rules.loader_overhead import loader_overhead
from nbgpudiag.diagnose.rules.slow_loading import slow_loading
from nbgpudiag.diagnose.rules.slow_storage import slow_storage
from nbgpudiag.diagnose.samples import top_line
from nbgpudiag.record.model import Location, Record
from nbgpudiag.record.results import Finding
from nbgpudiag.record.totals import whole
from nbgpudiag.record.units import counted, duration
from nbgpudiag.record.vocabulary import FindingKind

# A measured run needs a dozen steady steps, or three that take a while. With less, one pause decides the verdict.
ENOUGH_STEPS = 12
MIN_STEPS = 3
MIN_SECONDS = 0.25
MIN_TRACE_STEPS = 3  # the profiler's usual schedule, which has left the warm-up out already
# The share of the time in loading from which a trace without kernels gets a verdict. It is above the share of a major
# cause, since the host's clock alone is weaker evidence.
PLAINLY_LOADING_SHARE = 0.3
SUPPORTED_DEVICE_TYPES = ("cpu", "cuda")


def check_preconditions(context: Context) -> Finding | None:
    """Return the verdict to give in place of the rules' findings, or None if the rules can judge the record."""
    record = context.record
    if not whole(record).steps:
        return _no_training(record)
    if record.from_trace:
        return _check_trace(context)
    if _device_type(record) not in SUPPORTED_DEVICE_TYPES:
        return _unsupported_device(record)
    if not _has_enough_steps(context):
        return _too_few_steps(record)
    return None


def _check_trace(context: Context) -> Finding | None:
    record = context.record
    if context.loop.steps < MIN_TRACE_STEPS:
        return _trace_too_short(record)
    has_kernels = record.gpu_utilization is not None
    if has_kernels or record.model.device == "cpu":
        return None
    # With no kernels there is only the host's clock. It is right about loading if each step waits for the GPU.
    if _every_step_synchronizes(record) and context.loop.share("data") >= PLAINLY_LOADING_SHARE:
        return slow_storage(context) or loader_overhead(context) or slow_loading(context)
    return _trace_without_kernels()


def _every_step_synchronizes(record: Record) -> bool:
    sync_s = record.steps.phases.get("sync")
    if not sync_s:
        return False
    return all(sync_s)


def _has_enough_steps(context: Context) -> bool:
    loop = context.loop
    if loop.steps >= ENOUGH_STEPS:
        return True
    return loop.steps >= MIN_STEPS and loop.seconds >= MIN_SECONDS


def _device_type(record: Record) -> str:
    device = record.model.device or "cpu"
    device_type, _, _ = device.partition(":")
    return device_type


def _slowest_line(record: Record) -> Location | None:
    return top_line(sample for sample in record.samples if not sample.worker)


def _no_training(record: Record) -> Finding:
    if record.outcome == "running":
        title = "Waiting for the first step"
        evidence = "No step has ended yet."
        advice = ""
    elif record.outcome in ("stopped", "interrupted"):
        title = f"The run was {record.outcome} before its first step"
        evidence = f"In {duration(record.wall_s)} no step was made."
        advice = "Let it reach its loop. The lines show where the time went until then."
    else:
        title = "No training loop was seen"
        evidence = f"In {duration(record.wall_s)} no model was run and no backward pass was made."
        advice = "Profile the cell that runs the loop. The lines show where this one's time went."
    return Finding(FindingKind.NO_TRAINING, title, evidence, advice, location=_slowest_line(record))


def _too_few_steps(record: Record) -> Finding:
    if record.outcome == "running":
        title = "Measuring the first steps"
        advice = ""
    else:
        title = "The run is too short to judge"
        advice = "Let it run for at least 20 steps, or a few seconds."
    steps = counted(whole(record).steps, "step")
    evidence = f"{steps} in {duration(record.wall_s)}, of which the first are warm-up."
    return Finding(FindingKind.TOO_SHORT, title, evidence, advice, location=_slowest_line(record))


def _unsupported_device(record: Record) -> Finding:
    return Finding(
        FindingKind.TOO_SHORT,
        title="Too little was measured to judge",
        evidence=(
            f"The model is on {_device_type(record)}, whose work cannot be timed: "
            "the phases show only where Python waited."
        ),
        advice="See the time by line.",
        location=_slowest_line(record),
    )


def _trace_too_short(record: Record) -> Finding:
    steps = counted(len(record.steps.seconds), "step")
    return Finding(
        FindingKind.TOO_SHORT,
        title="The trace is too short to judge",
        evidence=f"It has {steps} in {duration(record.wall_s)}.",
        advice="Trace five steps or more.",
    )


def _trace_without_kernels() -> Finding:
    return Finding(
        FindingKind.TOO_SHORT,
        title="The trace has no GPU kernels, so it cannot show what holds the GPU up",
        evidence="The phases show only where Python spent its time, and the GPU may have been at work meanwhile.",
        advice="Trace with ProfilerActivity.CUDA. Where that is not allowed, %%gpudiag needs no tracing.",
    )
