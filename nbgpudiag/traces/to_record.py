"""Turning a trace into an ordinary record, so that the ordinary rules and views apply to it."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from nbgpudiag.record.kernels import Kernels
from nbgpudiag.record.model import Call, Gpu, Loader, Model, Reading, Record, Steps
from nbgpudiag.traces.events import GpuEvent, HostEvent, Trace
from nbgpudiag.traces.gpu_queue import GpuQueue
from nbgpudiag.traces.interval_set import IntervalSet
from nbgpudiag.traces.kernel_summary import RAN_ON_CPU, kernel_intervals_by_gpu, summarize_kernels
from nbgpudiag.traces.line_samples import line_samples
from nbgpudiag.traces.step_times import StepTimes
from nbgpudiag.traces.traced_loop import TracedLoop, find_loop
from nbgpudiag.version import __version__

_READINGS_PER_GPU = 100  # keeps a record small, and is enough points for a chart
_COMPILED_NAMES = ("Torch-Compiled", "TorchDynamo")  # how the events of `torch.compile` begin
_FROM_TRACE = "Read from a torch.profiler trace. The profiler slows Python down, and sees neither workers nor files."
_NO_KERNELS = (
    "The trace has no GPU kernels: it was taken without ProfilerActivity.CUDA, or CUPTI was not allowed to trace "
    "this card. That does not mean that the GPU was idle."
)


def trace_to_record(trace: Trace) -> Record:
    """Return the record of the loop that a trace shows. With several GPUs, phases follow the one with most kernels."""
    loop = find_loop(trace)
    on_gpu = loop.index.used_gpu()  # None if unknown
    if on_gpu is None and not trace.gpus:
        on_gpu = False
    kernels = summarize_kernels(loop, RAN_ON_CPU if on_gpu is False else _NO_KERNELS)

    intervals_by_gpu = kernel_intervals_by_gpu(loop)
    gpus_with_kernels = list(intervals_by_gpu)
    main_gpu = gpus_with_kernels[0] if gpus_with_kernels else min(trace.gpus, default=0)
    queue = GpuQueue(loop.index, main_gpu)
    step_times = StepTimes(loop, queue)
    steps = step_times.to_steps()
    return Record(
        wall_s=kernels.window_s,
        steps=steps,
        spans=step_times.to_spans(),
        samples=line_samples(loop),
        calls=_calls(loop, queue),
        loaders=_loaders(loop, steps),
        cards=_gpus(trace, gpus_with_kernels, main_gpu, on_gpu),
        readings=_readings(loop, intervals_by_gpu),
        gpu_utilization=kernels.utilization,
        model=_model(trace, kernels, main_gpu, on_gpu),
        from_trace=True,
        kernels=kernels,
        member=trace.rank,
        notes=_notes(trace, kernels, on_gpu),
        package_version=__version__,
    )


def _gpus(trace: Trace, gpus_with_kernels: list[int], main_gpu: int, on_gpu: bool | None) -> tuple[Gpu, ...]:
    """Return the GPUs in use, or one unused GPU if the model ran on the CPU beside it.

    A trace lists every GPU of the host, allocated to the job or not, so the other ones are left out.
    """
    if on_gpu is None:
        return ()
    if not on_gpu:
        return (trace.gpus[main_gpu],) if trace.gpus else ()
    gpus = []
    for index in sorted(gpus_with_kernels) or [main_gpu]:
        gpu = trace.gpus.get(index, Gpu(index, "GPU"))
        gpus.append(replace(gpu, in_use=True))
    return tuple(gpus)


def _model(trace: Trace, kernels: Kernels, main_gpu: int, on_gpu: bool | None) -> Model:
    device = None
    if on_gpu is not None:
        device = f"cuda:{main_gpu}" if on_gpu else "cpu"
    return Model(
        device=device,
        autocast=kernels.half_s > kernels.single_s,
        compiled=any(event.name.startswith(_COMPILED_NAMES) for event in trace.operators),
    )


def _notes(trace: Trace, kernels: Kernels, on_gpu: bool | None) -> tuple[str, ...]:
    notes = [_FROM_TRACE]
    if kernels.missing and on_gpu is not False:
        notes.append(f"{kernels.missing} The phases are by the host's clock.")
    if trace.unreadable_count:
        notes.append(f"{trace.unreadable_count:,} of the trace's events lack a valid name or time, and were left out.")
    return tuple(notes)


@dataclass
class _CallSums:
    """The figures of a `Call`, while they are added up."""

    count: float = 0.0
    host_s: float = 0.0
    blocked_s: float = 0.0
    bytes: float = 0.0
    pageable_bytes: float = 0.0

    def add(self, event: HostEvent, copies: list[GpuEvent], queue: GpuQueue) -> None:
        earlier_work_ends_s = float(queue.completion_times_s(event.start_s))
        self.count += 1
        self.host_s += event.seconds
        self.blocked_s += min(event.end_s, earlier_work_ends_s) - event.start_s
        self.bytes += sum(copy.bytes for copy in copies)
        self.pageable_bytes += sum(copy.bytes for copy in copies if not copy.is_pinned)


def _calls(loop: TracedLoop, queue: GpuQueue) -> tuple[Call, ...]:
    """Add up the training thread's copies to the GPU, and its other waits for the GPU, by operator."""
    copies_by_event: dict[HostEvent, list[GpuEvent]] = {}
    for copy, made_by in loop.index.copies("HtoD"):
        copies_by_event.setdefault(made_by, []).append(copy)
    for wait in loop.index.waits():
        copies_by_event.setdefault(wait, [])

    sums_by_call: defaultdict[tuple[str, str], _CallSums] = defaultdict(_CallSums)
    for event, copies in copies_by_event.items():
        if loop.starts_in_window(event):
            phase = "transfer" if copies else "sync"
            name = event.name.removeprefix("aten::")
            sums_by_call[phase, name].add(event, copies, queue)
    return tuple(
        Call(
            location=None,
            phase=phase,
            name=name,
            count=sums.count,
            host_s=sums.host_s,
            blocked_s=sums.blocked_s,
            bytes=sums.bytes,
            pageable_bytes=sums.pageable_bytes,
        )
        for (phase, name), sums in sums_by_call.items()
    )


def _loaders(loop: TracedLoop, steps: Steps) -> tuple[Loader, ...]:
    """Return one loader that stands for all fetches, if there are any: a trace does not tell loaders apart."""
    fetches = [fetch for fetch in loop.index.fetches if loop.starts_in_window(fetch)]
    if not fetches or not loop.steps.count:
        return ()
    usual_samples, _ = Counter(steps.samples).most_common(1)[0]
    fetches_from_workers = [fetch for fetch in fetches if "MultiProcessing" in fetch.name]
    has_workers = len(fetches_from_workers) > len(fetches) / 2
    loader = Loader(
        dataset="the data set",
        batch_size=usual_samples if usual_samples > 0 else None,
        num_workers=1 if has_workers else 0,  # a trace does not tell how many
        pin_memory=_copies_are_mostly_pinned(loop),
        training=bool(loop.steps.is_training.any()),
        batches=loop.steps.count,
        samples=sum(count for count in steps.samples if count > 0),
        wait_s=sum(fetch.seconds for fetch in fetches),
        workers_seen=not has_workers,
    )
    return (loader,)


def _copies_are_mostly_pinned(loop: TracedLoop) -> bool:
    pinned_bytes = 0
    pageable_bytes = 0
    for copy, _ in loop.index.copies("HtoD"):
        if copy.is_pinned:
            pinned_bytes += copy.bytes
        else:
            pageable_bytes += copy.bytes
    return pinned_bytes > pageable_bytes


def _readings(loop: TracedLoop, intervals_by_gpu: dict[int, IntervalSet]) -> tuple[Reading, ...]:
    """Return each GPU's utilization in equal parts of the window, in order of time."""
    edges_s, width_s = np.linspace(loop.start_s, loop.end_s, _READINGS_PER_GPU + 1, retstep=True)
    utilization_by_gpu = {}
    for gpu_index in sorted(intervals_by_gpu):
        busy_s = intervals_by_gpu[gpu_index].seconds_between(edges_s)
        utilization_by_gpu[gpu_index] = np.clip(busy_s / width_s, 0, 1)

    readings = []
    for part, end_s in enumerate(edges_s[1:]):
        for gpu_index, utilization in utilization_by_gpu.items():
            reading = Reading(
                time_s=float(end_s - loop.start_s),
                seconds=float(width_s),
                card=gpu_index,
                utilization=float(utilization[part]),
            )
            readings.append(reading)
    return tuple(readings)
