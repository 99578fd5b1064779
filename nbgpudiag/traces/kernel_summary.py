"""Summarizing the GPU's work in a trace: its kernels, copies and idle gaps."""

from __future__ import annotations

import re
from collections import defaultdict
from statistics import median
from typing import NamedTuple

import numpy as np

from nbgpudiag.record.kernels import Copies, Gap, Kernel, Kernels, Operator
from nbgpudiag.traces.events import GpuEvent, GpuEventKind
from nbgpudiag.traces.interval_set import IntervalSet
from nbgpudiag.traces.traced_loop import TracedLoop

RAN_ON_CPU = "The model ran on the CPU, so there are no kernels."

# These keep a record small whatever the trace holds. Only the first few rows of each list are shown.
_MAX_KERNEL_ROWS = 500
_MAX_OPERATORS = 10
_MAX_GAPS = 5
_MAX_NAME_CHARS = 500  # a templated kernel's name may have thousands

_MATRIX_KERNEL = re.compile("gemm|conv(?!ert)|[dw]grad|fprop|winograd|scudnn|xmma|nvjet|fmha|flash", re.IGNORECASE)
_MATRIX_OPERATOR = re.compile(
    r"aten::(linear|\w*conv(?!ert).*|\w*mm|matmul|einsum|\w*attention\w*|\w*(rnn|lstm|gru)\w*)"
)
# cuBLAS and cuDNN put the type in a kernel's name: fp16, bf16, f16f16, h884gemm, s16816gemm, nvjet_sm90_tst, e4m3.
_HALF_PRECISION = re.compile(
    r"half|f16|fp16|bfloat|hgemm|hcudnn|[hs]884|h1688|16816|nvjet_(sm\d+_)?[htq]|e4m3|fp8|flash", re.IGNORECASE
)
_FIRST_CAPABILITY_WITH_TENSOR_CORES = 7  # Volta


class _KernelGroup(NamedTuple):
    """The launches of one kernel by one operator."""

    name: str
    operator: str | None
    durations_s: list[float]


class _MatrixTime(NamedTuple):
    """The time of matrix products and convolutions, by precision."""

    single_s: float
    half_s: float


def kernel_intervals_by_gpu(loop: TracedLoop) -> dict[int, IntervalSet]:
    """Return when a kernel ran on each GPU that ran any, the GPU with most kernels first. Copies do not count."""
    kernels_by_gpu = defaultdict(list)
    for event in loop.trace.gpu_events:
        overlaps_window = event.end_s >= loop.start_s and event.start_s <= loop.end_s
        if event.kind == "kernel" and overlaps_window:
            kernels_by_gpu[event.gpu_index].append(event)
    gpu_indices = sorted(kernels_by_gpu, key=lambda gpu_index: -len(kernels_by_gpu[gpu_index]))
    return {gpu_index: IntervalSet.of(kernels_by_gpu[gpu_index]) for gpu_index in gpu_indices}


def summarize_kernels(loop: TracedLoop, reason_if_missing: str) -> Kernels:
    """Summarize the loop's window. If it has no kernels, the summary holds the reason and the host's operators."""
    window_s = loop.end_s - loop.start_s
    operators = _top_operators(loop)
    kernels = _events_in_window(loop, "kernel")
    if not kernels:
        return Kernels(window_s, loop.steps.count, reason_if_missing, operators=operators)

    groups = _group_kernels(loop, kernels)
    matrix_time = _matrix_time(groups)
    intervals_by_gpu = kernel_intervals_by_gpu(loop)
    main_gpu = next(iter(intervals_by_gpu))
    window_edges_s = np.array([loop.start_s, loop.end_s])
    busy_by_gpu_s = [intervals.seconds_between(window_edges_s) for intervals in intervals_by_gpu.values()]
    return Kernels(
        window_s,
        loop.steps.count,
        busy_s=float(np.mean(busy_by_gpu_s)),
        count=len(kernels),
        median_s=median(kernel.seconds for kernel in kernels),
        by_name=_kernel_rows(groups),
        operators=operators,
        copies=_copies_by_kind(loop),
        gaps=_longest_gaps(loop, intervals_by_gpu[main_gpu]),
        single_s=matrix_time.single_s,
        half_s=matrix_time.half_s,
        tensor_cores=_has_tensor_cores(loop, main_gpu),
    )


def _events_in_window(loop: TracedLoop, kind: GpuEventKind) -> list[GpuEvent]:
    of_kind = (event for event in loop.trace.gpu_events if event.kind == kind)
    return [event for event in of_kind if loop.start_s <= event.start_s and event.end_s <= loop.end_s]


def _group_kernels(loop: TracedLoop, kernels: list[GpuEvent]) -> list[_KernelGroup]:
    """Group the kernels by name and launching operator, most time first."""
    durations_s = defaultdict(list)
    for kernel in kernels:
        launch = loop.index.launches.get(kernel.correlation)
        operator = None
        if launch and launch.operator:
            operator = launch.operator.name
        durations_s[kernel.name, operator].append(kernel.seconds)
    groups = [_KernelGroup(name, operator, seconds) for (name, operator), seconds in durations_s.items()]
    return sorted(groups, key=lambda group: -sum(group.durations_s))


def _kernel_rows(groups: list[_KernelGroup]) -> tuple[Kernel, ...]:
    kept = groups[:_MAX_KERNEL_ROWS]
    other_durations_s = []
    for group in groups[_MAX_KERNEL_ROWS:]:
        other_durations_s += group.durations_s
    if other_durations_s:
        kept.append(_KernelGroup("(all other kernels)", None, other_durations_s))
    return tuple(
        Kernel(
            name=group.name[:_MAX_NAME_CHARS],
            operator=group.operator,
            count=len(group.durations_s),
            seconds=sum(group.durations_s),
            median_s=median(group.durations_s),
        )
        for group in kept
    )


def _matrix_time(groups: list[_KernelGroup]) -> _MatrixTime:
    single_s = 0.0
    half_s = 0.0
    for group in groups:
        is_matrix_work = _MATRIX_KERNEL.search(group.name) or _MATRIX_OPERATOR.fullmatch(group.operator or "")
        if not is_matrix_work:
            continue
        if _HALF_PRECISION.search(group.name):
            half_s += sum(group.durations_s)
        else:
            single_s += sum(group.durations_s)
    return _MatrixTime(single_s, half_s)


def _has_tensor_cores(loop: TracedLoop, gpu_index: int) -> bool | None:
    capability = loop.trace.capabilities.get(gpu_index)
    if capability is None:
        return None
    return capability >= _FIRST_CAPABILITY_WITH_TENSOR_CORES


def _top_operators(loop: TracedLoop) -> tuple[Operator, ...]:
    durations_s = defaultdict(list)
    for event in loop.index.outermost_operators:
        if loop.starts_in_window(event):
            durations_s[event.name].append(event.seconds)
    operators = [Operator(name, len(seconds), sum(seconds)) for name, seconds in durations_s.items()]
    operators.sort(key=lambda operator: -operator.seconds)
    return tuple(operators[:_MAX_OPERATORS])


def _copies_by_kind(loop: TracedLoop) -> tuple[Copies, ...]:
    """Add up the copies between host and GPU: those to the GPU first, and pinned before pageable."""
    copies_by_kind = defaultdict(list)
    for copy in _events_in_window(loop, "copy"):
        to_gpu = "HtoD" in copy.name
        if to_gpu or "DtoH" in copy.name:
            copies_by_kind[to_gpu, copy.is_pinned].append(copy)
    return tuple(
        Copies(
            to_card=to_gpu,
            pinned=pinned,
            count=len(copies),
            seconds=sum(copy.seconds for copy in copies),
            bytes=sum(copy.bytes for copy in copies),
        )
        for (to_gpu, pinned), copies in sorted(copies_by_kind.items(), reverse=True)
    )


def _longest_gaps(loop: TracedLoop, busy: IntervalSet) -> tuple[Gap, ...]:
    """Return the longest times with no kernel, those before the first kernel and after the last included."""
    starts_s = np.append(loop.start_s, busy.ends_s).clip(loop.start_s, loop.end_s)
    ends_s = np.append(busy.starts_s, loop.end_s).clip(loop.start_s, loop.end_s)
    longest_first = np.argsort(starts_s - ends_s, kind="stable")
    gaps = []
    for position in longest_first[:_MAX_GAPS]:
        start_s = float(starts_s[position])
        end_s = float(ends_s[position])
        if end_s <= start_s:
            break
        gap = Gap(
            start_s=start_s - loop.start_s,
            seconds=end_s - start_s,
            phase=loop.phases.longest_between(start_s, end_s),
            operator=_dominant_operator(loop, start_s, end_s),
        )
        gaps.append(gap)
    return tuple(gaps)


def _dominant_operator(loop: TracedLoop, start_s: float, end_s: float) -> str | None:
    """Return the operator that ran for more than half of the time between two moments, if one did."""
    overlaps_s: defaultdict[str, float] = defaultdict(float)
    for event in loop.index.outermost_operators:
        if event.end_s > start_s and event.start_s < end_s:
            overlaps_s[event.name] += min(event.end_s, end_s) - max(event.start_s, start_s)
    half_s = (end_s - start_s) / 2
    for name, overlap_s in overlaps_s.items():
        if overlap_s > half_s:
            return name
    return None
