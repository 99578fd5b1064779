"""`cpu-limit`: the job has too few cores for its workers or threads, or other processes take them."""

from __future__ import annotations

from nbgpudiag.diagnose import crowding, limits
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.samples import top_line
from nbgpudiag.diagnose.supply import supply
from nbgpudiag.diagnose.thresholds import CROWDED_SHARE
from nbgpudiag.diagnose.wording import displayed_busy_share
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted, percent
from nbgpudiag.record.vocabulary import FindingKind

# The share of the time lost to queueing or to the quota, from which it is reported. It lies between the shares of a
# minor and a major cause: a little of either is normal on a shared machine.
MIN_LOST_SHARE = 0.15
SPARE_WORKERS = 0.5  # the count of busy workers is an estimate, so it must exceed the cores by this much


def cpu_limit(context: Context) -> Finding | None:
    """Report the first of: too many workers, too many threads, a CPU quota that pauses the job, a crowded machine."""
    cores = context.record.machine.cores
    if cores is None:
        return None
    return (
        _too_many_workers(context, cores)
        or _too_many_threads(context, cores)
        or _quota_pauses(context, cores)
        or _crowded_machine(context)
    )


def _too_many_workers(context: Context, cores: float) -> Finding | None:
    machine = context.record.machine
    loader = context.slowest_loader
    if not loader or not loader.effort or not loader.effort.seconds:
        return None
    source = supply(context)
    computing_share = 1 - (source.waiting or 0.0)  # a worker needs no core while it waits for I/O
    busy_workers = loader.num_workers * computing_share
    if busy_workers <= cores + SPARE_WORKERS:
        return None
    workers_queued_share = (loader.effort.queued_s or 0.0) / loader.effort.seconds
    if workers_queued_share < CROWDED_SHARE and not _is_often_paused(context):
        return None

    evidence = (
        f"The workers spend {percent(workers_queued_share)} of their working time queueing for a core, "
        f"and the loop waits {percent(source.share)} of its time for them."
    )
    count = _whole_cores(cores / computing_share)
    queued_while_idle = min(context.queued_share, _gpu_idle_share(context))
    workers = counted(loader.num_workers, "busy worker")
    return Finding(
        FindingKind.CPU_LIMIT,
        title=f"{workers} share {limits.cores_in_words(machine)}, and cannot keep up",
        evidence=_add_pauses(context, evidence),
        advice=(
            f"More workers will not help. Use {counted(count, 'worker')}, "
            f"and make loading cheaper or {limits.advise_more_cores(machine)}."
        ),
        share=max(source.share, queued_while_idle),
        location=source.line,
        command=f"DataLoader(..., num_workers={count})",
    )


def _too_many_threads(context: Context, cores: float) -> Finding | None:
    machine = context.record.machine
    threads = machine.torch_threads or 1
    lost_share = max(context.queued_share, _paused_share(context))
    if threads <= cores or lost_share < MIN_LOST_SHARE:
        return None
    queued = percent(context.queued_share)
    evidence = f"The threads hold each other up: the loop queues for a core {queued} of the whole run."
    count = _whole_cores(cores)
    return Finding(
        FindingKind.CPU_LIMIT,
        title=f"PyTorch runs {threads} threads on {limits.cores_in_words(machine)}",
        evidence=_add_pauses(context, evidence),
        advice=f"Use {counted(count, 'thread')}, or {limits.advise_more_cores(machine)}.",
        share=min(_gpu_idle_share(context), lost_share),
        location=top_line(sample for sample in context.samples if not sample.worker),
        command=f"torch.set_num_threads({count})",
    )


def _quota_pauses(context: Context, cores: float) -> Finding | None:
    machine = context.record.machine
    if machine.cores_limited_by != "quota" or not _is_often_paused(context):
        return None
    idle_share = _gpu_idle_share(context)
    if idle_share <= MIN_LOST_SHARE:
        return None
    return Finding(
        FindingKind.CPU_LIMIT,
        title=f"The job's CPU quota of {counted(cores, 'core')} keeps pausing it",
        evidence=_describe_pauses(context),
        advice=f"Use fewer workers or threads, or {limits.advise_more_cores(machine)}.",
        share=min(_paused_share(context), idle_share),
    )


def _crowded_machine(context: Context) -> Finding | None:
    if not crowding.explains_idle_gpu(context):
        return None
    record = context.record
    lost_share = crowding.lost_share(context)
    used = crowding.cores_used(record) or 0.0
    busy = percent(displayed_busy_share(context))
    advice = "Stop your other jobs and kernels (see top), or move to cores of your own. Then measure again."
    command = None
    if crowding.spinning_share(context) >= CROWDED_SHARE:
        advice += " Until then, use one thread: PyTorch's threads wait for whichever of them has no core."
        command = "torch.set_num_threads(1)"
    return Finding(
        FindingKind.CPU_LIMIT,
        title=f"The machine is crowded, and the GPU is busy only {busy} of the loop's time",
        evidence=(
            f"Other processes hold the job up for as much as {percent(lost_share)} of its time, and it gets "
            f"{used:.1f} cores out of {record.machine.cores:g}. That alone may be why the GPU waits."
        ),
        advice=advice,
        share=_gpu_idle_share(context),
        command=command,
    )


def _whole_cores(cores: float) -> int:
    return max(1, int(cores))


def _gpu_idle_share(context: Context) -> float:
    """Return the share of the loop in which the GPU is idle.

    This bounds the time at stake, since waiting for a core costs nothing while the GPU has work.
    """
    return 1 - context.busy


def _paused_share(context: Context) -> float:
    """Return the share of the cell's time in which the CPU quota paused the job."""
    record = context.record
    if not record.machine.throttled_s:
        return 0.0
    return min(1.0, record.machine.throttled_s / record.wall_s)


def _is_often_paused(context: Context) -> bool:
    return _paused_share(context) >= MIN_LOST_SHARE


def _describe_pauses(context: Context) -> str:
    return f"The quota paused the job for {percent(_paused_share(context))} of the whole run."


def _add_pauses(context: Context, evidence: str) -> str:
    if _is_often_paused(context):
        return f"{evidence} {_describe_pauses(context)}"
    return evidence
