"""`memory-growth`: GPU or host memory keeps rising through the run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.quarters import QUARTERS, comparable_spans, split_into_quarters
from nbgpudiag.record.model import Location, Observation, Record, Span
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import duration, size
from nbgpudiag.record.vocabulary import FindingKind

# Caches and allocators' arenas settle below these.
MIN_GPU_GROWTH_BYTES = 32 * 2**20
MIN_HOST_GROWTH_BYTES = 128 * 2**20
KNOWN_LINE_FACTOR = 0.25  # less growth is enough once a line is known to add to a variable, which no cache explains
MIN_RATE_RATIO = 0.25  # of the slowest rise between quarters to the fastest; a cache that fills up levels off more
# Growth that would take longer to fill the memory is not reported. A longer limit would warn more runs that end first.
MAX_TIME_LEFT_S = 4 * 3600
MIN_LATE_RATE_RATIO = 0.5  # of the rise a step in the second half of the steps to the first; a leak keeps its rate
# The host's allocator can take a few dozen steps to settle, gaining several times a step's buffers meanwhile.
HOST_WARM_UP_STEPS = 48
MAX_HOST_WARM_UP_BYTES = 2**30


class _MemoryUse(NamedTuple):
    time_s: float
    steps: int  # of training, so far
    used_bytes: int


class _Memory(NamedTuple):
    """One kind of memory over a series of steady training steps."""

    name: str
    uses: list[_MemoryUse]
    free_bytes: int | None  # at the end
    min_growth_bytes: int


def memory_growth(context: Context) -> Finding | None:
    """Report GPU memory, or else host memory, that rises for as long as a model trains and would soon run out."""
    findings = (_check(context, memory) for memory in chain(_gpu_memory(context), _host_memory(context)))
    return next(filter(None, findings), None)


def _gpu_memory(context: Context) -> Iterator[_Memory]:
    for uses in _series(context.record, lambda span: span.gpu_bytes):
        free_bytes = None
        if uses and context.card and context.card.memory_bytes:
            free_bytes = context.card.memory_bytes - uses[-1].used_bytes
        yield _Memory("GPU", uses, free_bytes, MIN_GPU_GROWTH_BYTES)


def _host_memory(context: Context) -> Iterator[_Memory]:
    for uses in _series(context.record, lambda span: span.host_bytes):
        if uses and not _may_be_warming_up(uses):
            yield _Memory("Host", uses, context.record.machine.memory_free_bytes, MIN_HOST_GROWTH_BYTES)


def _series(record: Record, used_bytes: Callable[[Span], int | None]) -> Iterator[list[_MemoryUse]]:
    """Yield the readings that can be compared with each other, which in a sweep are those of one model."""
    training = [span for span in record.spans if span.stage == "training"]
    steps_by_end = dict(zip(map(id, training), accumulate(span.steps for span in training)))
    for spans in comparable_spans(record, used_bytes):
        yield [_MemoryUse(span.start_s + span.seconds, steps_by_end[id(span)], used_bytes(span) or 0) for span in spans]


def _may_be_warming_up(uses: list[_MemoryUse]) -> bool:
    """The host's figure includes what its allocator holds in reserve. The GPU's counts only tensors."""
    first = uses[0]
    last = uses[-1]
    is_early = last.steps - first.steps < HOST_WARM_UP_STEPS
    return is_early and last.used_bytes - first.used_bytes < MAX_HOST_WARM_UP_BYTES


def _check(context: Context, memory: _Memory) -> Finding | None:
    variable = _growing_variable(context.record)
    location = variable.location if variable else None
    min_growth_bytes: float = memory.min_growth_bytes
    if location:
        min_growth_bytes *= KNOWN_LINE_FACTOR
    if not _grows_steadily(memory.uses, min_growth_bytes):
        return None

    first, *_, last = memory.uses
    grown_bytes = last.used_bytes - first.used_bytes
    seconds = last.time_s - first.time_s
    if grown_bytes <= 0:
        return None
    title = f"{memory.name} memory keeps rising"
    if memory.free_bytes:
        left_s = memory.free_bytes * seconds / grown_bytes
        if left_s > MAX_TIME_LEFT_S:
            return None
        title += f": at this rate it runs out in {duration(left_s)}"

    step_bytes = _bytes_per_step(first, last)
    evidence = f"It rose by {size(grown_bytes)} in {duration(seconds)}, or {size(step_bytes)} a step."
    if variable:
        phase = _phase_of(context.record, location)
        evidence += f" The variable {variable.name} grows with it, in the {phase} phase."
    return Finding(
        FindingKind.MEMORY_GROWTH,
        title=title,
        evidence=evidence,
        advice=(
            "Keep numbers, not tensors, from step to step: a tensor holds its whole graph. "
            "Use .item() or .detach(), and keep only the outputs that you need."
        ),
        location=location,
    )


def _grows_steadily(uses: list[_MemoryUse], min_growth_bytes: float) -> bool:
    """Judge by the lowest use in each quarter, which leaves out memory that is freed again."""
    if len(uses) < QUARTERS:
        return False
    lows = [min(quarter, key=lambda use: use.used_bytes) for quarter in split_into_quarters(uses)]
    rates = [_bytes_per_step(earlier, later) for earlier, later in pairwise(lows)]
    grown_bytes = lows[-1].used_bytes - lows[0].used_bytes
    return grown_bytes >= min_growth_bytes and min(rates) >= MIN_RATE_RATIO * max(rates) and _still_grows(uses)


def _still_grows(uses: list[_MemoryUse]) -> bool:
    """Readings are dense at first, so all four quarters of them may lie within a warm-up. The steps' halves cannot."""
    first, *inner, last = uses
    halfway = (first.steps + last.steps) / 2
    middle = min(inner, key=lambda use: abs(use.steps - halfway))
    return _bytes_per_step(middle, last) >= MIN_LATE_RATE_RATIO * _bytes_per_step(first, middle)


def _bytes_per_step(earlier: _MemoryUse, later: _MemoryUse) -> float:
    """By steps and not by time, which other programs on the machine stretch."""
    return (later.used_bytes - earlier.used_bytes) / max(1, later.steps - earlier.steps)


def _growing_variable(record: Record) -> Observation | None:
    """Return the first variable that was seen to grow, preferring one whose line is known."""
    growing = [clue for clue in record.clues if clue.kind == "grows"]
    return min(growing, key=lambda clue: clue.location is None, default=None)


def _phase_of(record: Record, location: Location | None) -> str:
    """Return the phase in which a line was sampled, or "other" if it never was."""
    for sample in record.samples:
        if location and sample.location == location:
            return sample.phase
    return "other"
