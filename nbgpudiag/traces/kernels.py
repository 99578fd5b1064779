"""What the card did in a trace's steps."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from statistics import median

import numpy as np

from nbgpudiag.record.kernels import Copies, Gap, Kernel, Kernels, Operator
from nbgpudiag.record.model import PHASES
from nbgpudiag.traces.cover import Cover
from nbgpudiag.traces.events import Work
from nbgpudiag.traces.timeline import Timeline

_MOST_KERNELS, _MOST_OPERATORS, _MOST_GAPS = 500, 10, 5
_MATRIX_KERNEL = re.compile("gemm|conv(?!ert)|[dw]grad|fprop|winograd|scudnn|xmma|nvjet|fmha|flash", re.IGNORECASE)
_MATRIX_OPERATOR = re.compile(
    r"aten::(linear|\w*conv(?!ert).*|\w*mm|matmul|einsum|\w*attention\w*|\w*(rnn|lstm|gru)\w*)"
)
# cuBLAS and cuDNN put the type in a kernel's name: fp16, bf16, f16f16, h884gemm, s16816gemm, nvjet_hsh, e4m3.
_HALF = re.compile(r"half|f16|fp16|bfloat|hgemm|hcudnn|[hs]884|h1688|16816|nvjet_[htq]|e4m3|fp8|flash", re.IGNORECASE)
_TENSOR_CORES_FROM = 7  # compute capability: Volta


def in_window(timeline: Timeline, kind: str) -> list[Work]:
    return [w for w in timeline.trace.work if w.kind == kind and timeline.start <= w.start and w.end <= timeline.end]


def running(timeline: Timeline) -> dict[int, Cover]:
    """When a kernel ran on each card that ran any, the busiest card first. Copies do not count."""
    by_card = defaultdict(list)
    for work in timeline.trace.work:
        if work.kind == "kernel" and work.end >= timeline.start and work.start <= timeline.end:
            by_card[work.card].append(work)
    return {card: Cover(by_card[card]) for card in sorted(by_card, key=lambda card: -len(by_card[card]))}


def summarize(timeline: Timeline, missing: str) -> Kernels:
    """`missing` is the reason to give if the trace has no kernels."""
    window_s, operators, cards = timeline.end - timeline.start, _operators(timeline), running(timeline)
    if not (kernels := in_window(timeline, "kernel")):
        return Kernels(window_s, timeline.steps, missing, operators=operators)
    lengths = defaultdict(list)
    for work in kernels:
        launch = timeline.launches.get(work.correlation)
        lengths[work.name, launch.operator.name if launch and launch.operator else None].append(work.end - work.start)
    groups = sorted(lengths.items(), key=lambda group: -sum(group[1]))
    matrix_s: Counter[bool] = Counter()
    for (name, operator), seconds in groups:
        if _MATRIX_KERNEL.search(name) or _MATRIX_OPERATOR.fullmatch(operator or ""):
            matrix_s[bool(_HALF.search(name))] += sum(seconds)  # type: ignore[assignment]
    if rest := [length for _, seconds in groups[_MOST_KERNELS:] for length in seconds]:
        groups[_MOST_KERNELS:] = [(("(all other kernels)", None), rest)]
    busiest = next(iter(cards))
    capability = timeline.trace.capabilities.get(busiest)
    return Kernels(
        window_s,
        timeline.steps,
        busy_s=float(np.mean([cover.seconds_between([timeline.start, timeline.end]) for cover in cards.values()])),
        count=len(kernels),
        median_s=median(work.end - work.start for work in kernels),
        by_name=tuple(Kernel(name[:500], op, len(s), sum(s), median(s)) for (name, op), s in groups),
        operators=operators,
        copies=_copies(timeline),
        gaps=_gaps(timeline, cards[busiest]),
        single_s=float(matrix_s[False]),
        half_s=float(matrix_s[True]),
        tensor_cores=None if capability is None else capability >= _TENSOR_CORES_FROM,
    )


def _operators(timeline: Timeline) -> tuple[Operator, ...]:
    lengths = defaultdict(list)
    for op in timeline.operators:
        if timeline.start <= op.start < timeline.end:
            lengths[op.name].append(op.end - op.start)
    operators = [Operator(name, len(seconds), sum(seconds)) for name, seconds in lengths.items()]
    return tuple(sorted(operators, key=lambda operator: -operator.seconds)[:_MOST_OPERATORS])


def _copies(timeline: Timeline) -> tuple[Copies, ...]:
    """Their names are like "Memcpy HtoD (Pageable -> Device)"."""
    kinds = defaultdict(list)
    for work in in_window(timeline, "copy"):
        if "HtoD" in work.name or "DtoH" in work.name:
            kinds["HtoD" in work.name, "Pinned" in work.name].append(work)
    return tuple(
        Copies(to_card, pinned, len(copies), sum(c.end - c.start for c in copies), sum(c.bytes for c in copies))
        for (to_card, pinned), copies in sorted(kinds.items(), reverse=True)
    )


def _gaps(timeline: Timeline, busy: Cover) -> tuple[Gap, ...]:
    starts = np.clip(np.append(timeline.start, busy.ends), timeline.start, timeline.end)
    ends = np.clip(np.append(busy.starts, timeline.end), timeline.start, timeline.end)
    gaps = []
    for row in np.argsort(starts - ends, kind="stable")[:_MOST_GAPS]:
        start, end = float(starts[row]), float(ends[row])
        if end <= start:
            break
        by_phase = np.bincount(timeline.phases, np.diff(np.clip(timeline.edges, start, end)))
        by_operator: defaultdict[str, float] = defaultdict(float)
        for op in timeline.operators:
            if op.end > start and op.start < end:
                by_operator[op.name] += min(op.end, end) - max(op.start, start)
        operator = next((name for name, seconds in by_operator.items() if seconds > (end - start) / 2), None)
        gaps.append(Gap(start - timeline.start, end - start, PHASES[by_phase.argmax()], operator))
    return tuple(gaps)
