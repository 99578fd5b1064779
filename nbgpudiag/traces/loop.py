"""A trace as an ordinary record, so that the ordinary rules and views apply to it."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from nbgpudiag.record.model import (
    PHASES,
    Call,
    Gpu,
    LineSample,
    Loader,
    Location,
    Model,
    Reading,
    Record,
    Span,
    Stage,
    Steps,
)
from nbgpudiag.traces import kernels, stacks
from nbgpudiag.traces.cover import Cover, Times
from nbgpudiag.traces.events import Op, Trace, Work
from nbgpudiag.traces.timeline import Timeline

_MOST_SPANS, _MOST_READINGS, _MOST_SAMPLES = 200, 100, 500
_HELD_S = 1e-3  # a launch reaches an idle card in microseconds
_WARM_UP_FROM_STEPS = 4  # a shorter trace cannot spare its first step
_NO_KERNELS = (
    "The trace has no GPU kernels: it was taken without ProfilerActivity.CUDA, or CUPTI was not allowed to trace "
    "this card. That does not mean that the GPU was idle."
)
ON_CPU = "The model ran on the CPU, so there are no kernels."


def to_record(trace: Trace) -> Record:
    timeline = Timeline(trace)
    cards = kernels.running(timeline)
    on_gpu = bool(trace.work) or timeline.backward_elsewhere
    if on_gpu is None and not trace.cards:
        on_gpu = False
    summary = kernels.summarize(timeline, ON_CPU if on_gpu is False else _NO_KERNELS)
    first_card = next(iter(cards), min(trace.cards, default=0))
    queue = _Queue(timeline, first_card)
    stages = _stages(timeline)
    steps, spans = _steps(timeline, queue, stages)
    in_use = set(cards) or ({first_card} if on_gpu else set())
    # A trace lists every card of the host, allocated or not, so the unused ones are left out.
    shown = sorted(in_use) or ([first_card] if trace.cards and on_gpu is False else [])
    notes = ["Read from a torch.profiler trace. The profiler slows Python down, and sees neither workers nor files."]
    if summary.missing and on_gpu is not False:
        notes.append(f"{summary.missing} The phases are by the host's clock.")
    if trace.unreadable:
        notes.append(f"{trace.unreadable:,} of the trace's events lack a valid name or time, and were left out.")
    return Record(
        summary.window_s,
        steps=steps,
        spans=spans,
        samples=_samples(timeline, stages),
        calls=_calls(timeline, queue),
        loaders=_loaders(timeline, steps),
        cards=tuple(replace(trace.cards.get(n, Gpu(n, "GPU")), in_use=n in in_use) for n in shown),
        readings=_readings(timeline, cards),
        gpu_utilization=summary.utilization,
        model=Model(
            f"cuda:{first_card}" if on_gpu else None if on_gpu is None else "cpu",
            autocast=summary.half_s > summary.single_s,
            compiled=any(op.name.startswith(("Torch-Compiled", "TorchDynamo")) for op in trace.ops),
        ),
        from_trace=True,
        kernels=summary,
        member=trace.member,
        notes=tuple(notes),
    )


class _Queue:
    """One card's backlog: when a CUDA event, had one been recorded on the main stream, would have completed."""

    def __init__(self, timeline: Timeline, card: int) -> None:
        work = [work for work in timeline.trace.work if work.card == card]
        computing = [item for item in work if not item.name.startswith("nccl")]
        by_stream: defaultdict[str, float] = defaultdict(float)
        for item in computing:
            by_stream[item.stream] += item.end - item.start if item.kind == "kernel" else 0.0
        main = max(by_stream, key=by_stream.__getitem__, default=None)
        queued = sorted((timeline.launched_at(item), item.end) for item in work if item.stream == main)
        self._launches = np.array([launched for launched, _ in queued])
        self._drains = np.maximum.accumulate([-np.inf, *(end for _, end in queued)])
        # Work that is launched and does not start waits for something that the trace lacks: another process on the
        # card, or with several ranks a collective. The host is not to blame for that.
        held = [
            (timeline.launched_at(item), item.start) for item in work if (item.stream, item.kind) == (main, "kernel")
        ]
        held = [(launched, start) for launched, start in held if start - launched > _HELD_S]
        self.computing, self.working = Cover(computing), Cover([*work, *held])
        if timeline.trace.member or len(computing) < len(work):
            self.computing = self.computing.bridged(_HELD_S, within=self.working)
        else:
            self.computing = self.working

    def reaches(self, times: ArrayLike) -> Times:
        return np.asarray(np.maximum(times, self._drains[np.searchsorted(self._launches, times)]))


def _stages(timeline: Timeline) -> list[Stage]:
    """Each step's stage, and then `outside`, so that -1 and `steps` both index that."""
    stages: list[Stage] = ["training" if training else "evaluation" for training in timeline.training]
    if timeline.from_start and timeline.steps >= _WARM_UP_FROM_STEPS:
        stages[0] = "warm-up"
    return [*stages, "outside"]


def _steps(timeline: Timeline, queue: _Queue, stages: list[Stage]) -> tuple[Steps, tuple[Span, ...]]:
    """As in a measured run, a phase lasts until the card has done its work, so loading behind kernels is free."""
    edges = np.minimum(queue.reaches(timeline.edges), timeline.end)
    edges[0] = timeline.start
    rows = timeline.step_at((timeline.edges[:-1] + timeline.edges[1:]) / 2) % (timeline.steps + 1)
    computing_s = queue.computing.seconds_between(edges)
    exchanging_s = np.maximum(0.0, queue.working.seconds_between(edges) - computing_s)
    seconds, busy = np.zeros((2, timeline.steps + 1, len(PHASES)))
    np.add.at(seconds, (rows, timeline.phases), np.maximum(0.0, np.diff(edges) - exchanging_s))
    np.add.at(busy, (rows, timeline.phases), computing_s)
    for table in (seconds, busy):
        np.add.at(table[:, PHASES.index("communication")], rows, exchanging_s)
    busy[:, PHASES.index("transfer")] = 0.0

    samples = [-1] * (timeline.steps + 1)
    sized = sorted((op for op in timeline.trace.ops if op.batch and op.thread == timeline.thread), reverse=True)
    for op, row in zip(sized, timeline.step_at([op.start for op in sized])):
        samples[row] = op.batch or -1  # the step's earliest comes last
    samples[-1] = -1

    groups: list[list[int]] = []
    for row, stage in enumerate(stages):
        if not groups or stages[groups[-1][0]] != stage or len(groups[-1]) > timeline.steps // _MOST_SPANS:
            groups.append([])
        groups[-1].append(row)
    starts = np.concatenate([[0.0], np.cumsum(seconds.sum(1))])
    spans = tuple(
        Span(
            stages[group[0]],
            float(starts[group[0]]),
            float(seconds[group].sum()),
            steps=sum(row < timeline.steps for row in group),
            samples=sum(max(0, samples[row]) for row in group),
            sampled=_by_phase(seconds[group]),
            busy=_by_phase(busy[group]),
        )
        for group in groups
        if seconds[group].any()
    )
    steps = Steps(
        array("b", map(int, timeline.training)),
        array("i", samples[:-1]),
        array("f", seconds[:-1].sum(1)),
        array("i", range(timeline.steps)),
        {name: array("f", seconds[:-1, PHASES.index(name)]) for name in _by_phase(seconds[:-1])},
    )
    return steps, spans


def _by_phase(rows: Times) -> dict[str, float]:
    return {name: float(seconds) for name, seconds in zip(PHASES, rows.sum(0)) if seconds > 1e-9}


def _samples(timeline: Timeline, stages: list[Stage]) -> tuple[LineSample, ...]:
    clipped = (
        stacks.Stretch(max(start, timeline.start), min(end, timeline.end), location, activity)
        for start, end, location, activity in stacks.stretches(timeline)
    )
    stretches = [stretch for stretch in clipped if stretch.end > stretch.start]
    middles = [(stretch.start + stretch.end) / 2 for stretch in stretches]
    sums: defaultdict[tuple[Location | None, Stage, str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for stretch, middle, row, phase in zip(stretches, middles, timeline.step_at(middles), timeline.phase_at(middles)):
        entry = sums[stretch.location, stages[row], PHASES[phase], stretch.activity * (PHASES[phase] == "data")]
        entry[0] += stretch.end - stretch.start
        entry[1] += (stretch.end - stretch.start) * (middle - timeline.start)
    samples = [
        LineSample(*key, seconds, mean_time_s=moment / seconds, loading=key[2] == "data")
        for key, (seconds, moment) in sums.items()
    ]
    return tuple(sorted(samples, key=lambda sample: -sample.seconds)[:_MOST_SAMPLES])


def _calls(timeline: Timeline, queue: _Queue) -> tuple[Call, ...]:
    made: defaultdict[Op, list[Work]] = defaultdict(list)
    for work, op in timeline.copies("HtoD"):
        made[op].append(work)
    waits = [wait.operator or wait.call for wait in timeline.waits if wait.call.thread == timeline.thread]
    sums: defaultdict[tuple[str, str], list[list[float]]] = defaultdict(list)
    for op in dict.fromkeys([*made, *waits]):
        if timeline.start <= op.start < timeline.end:
            copies = made.get(op, [])
            blocked_s = min(op.end, float(queue.reaches(op.start))) - op.start
            sizes = [sum(c.bytes for c in copies), sum(c.bytes for c in copies if "Pinned" not in c.name)]
            key = "transfer" if copies else "sync", op.name.removeprefix("aten::")
            sums[key].append([1, op.end - op.start, blocked_s, *sizes])
    return tuple(Call(None, *key, *map(float, np.sum(rows, 0))) for key, rows in sums.items())


def _loaders(timeline: Timeline, steps: Steps) -> tuple[Loader, ...]:
    """A trace tells whether a loader has workers, but not how many."""
    fetches = [op for op in timeline.fetches if timeline.start <= op.start < timeline.end]
    if not (fetches and timeline.steps):
        return ()
    batch_size = Counter(steps.samples).most_common(1)[0][0]
    parallel = sum("MultiProcessing" in op.name for op in fetches) > len(fetches) / 2
    copies = [work for work, _ in timeline.copies("HtoD")]
    loader = Loader(
        "the data set",
        batch_size if batch_size > 0 else None,
        int(parallel),
        pin_memory=2 * sum(c.bytes for c in copies if "Pinned" in c.name) > sum(c.bytes for c in copies),
        training=bool(timeline.training.any()),
        batches=timeline.steps,
        samples=sum(count for count in steps.samples if count > 0),
        wait_s=sum(op.end - op.start for op in fetches),
        workers_seen=not parallel,
    )
    return (loader,)


def _readings(timeline: Timeline, cards: dict[int, Cover]) -> tuple[Reading, ...]:
    edges, width_s = np.linspace(timeline.start, timeline.end, _MOST_READINGS + 1, retstep=True)
    shares = {card: np.clip(cards[card].seconds_between(edges) / width_s, 0, 1) for card in sorted(cards)}
    return tuple(
        Reading(float(end - timeline.start), float(width_s), card, float(share[row]))
        for row, end in enumerate(edges[1:])
        for card, share in shares.items()
    )
