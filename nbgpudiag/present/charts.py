"""What the charts over time show. Bokeh draws them in the live panel, and SVG everywhere else."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from nbgpudiag.present.summary import cards_in_use
from nbgpudiag.record.model import PHASES, Gpu, Reading, Record, Span
from nbgpudiag.record.totals import Totals, main_stage
from nbgpudiag.record.units import size

# Okabe and Ito's colour-blind-safe palette: cool where the model works, warm where it waits.
COLOURS = {
    "data": "#e69f00",
    "transfer": "#cc79a7",
    "forward": "#56b4e9",
    "backward": "#0072b2",
    "optimizer": "#009e73",
    "sync": "#d55e00",
    "other": "#9aa0a6",
    "communication": "#f0e442",
}
LOAD_COLOUR, MEMORY_COLOUR = "#8a6de9", "#80868b"
MOST_POINTS = 60  # about 7 pixels each; this bounds an update's cost and the saved report's size
MOST_CARDS = 8

_Steps = dict[tuple[float, float], Totals]  # by the stretch of time that they took


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    shape: Literal["area", "dashes", "stack"]
    values: list[float | None]


@dataclass(frozen=True)
class Chart:
    """Each value holds from `left` to `right`, in `time_unit`. The axis runs from 0 to `top`, in `unit`."""

    title: str
    unit: str
    top: float
    time_unit: str
    end: float
    left: list[float]
    right: list[float]
    series: list[Series]
    note: str = ""


def charts(record: Record) -> list[Chart]:
    """A chart for each card in use, or else for the CPU; and one of the steps."""
    cards = (cards_in_use(record) or record.cards[:1])[:MOST_CARDS]
    steps = _step_totals(record)
    return [*([_card(record, card, steps) for card in cards] or [_cpu(record)]), _steps(record, steps)]


def _round_up(value: float) -> float:
    """The next number that halves into a tidy axis label."""
    power = 10.0 ** math.floor(math.log10(value)) if value > 0 else 1.0
    return next(step * power for step in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10) if step * power >= value * 0.999999)


def _chart(
    record: Record,
    title: str,
    unit: str,
    top: float,
    extents: Sequence[tuple[float, float]],
    series: list[Series],
    note: str = "",
) -> Chart:
    unit_s, time_unit = (3600, "h") if record.wall_s > 7200 else (60, "min") if record.wall_s > 300 else (1, "s")
    left, right = ([round(extent[side] / unit_s, 4) for extent in extents] for side in (0, 1))
    return Chart(title, unit, top, time_unit, round(max(record.wall_s, 1e-3) / unit_s, 4), left, right, series, note)


def _grouped(readings: Sequence[Reading]) -> list[Sequence[Reading]]:
    each = max(1, math.ceil(len(readings) / MOST_POINTS))
    return [readings[start : start + each] for start in range(0, len(readings), each)]


def _extents(groups: Iterable[Sequence[Reading]]) -> list[tuple[float, float]]:
    return [(max(0.0, group[0].time_s - group[0].seconds), group[-1].time_s) for group in groups]


def _means(
    groups: Iterable[Sequence[Reading]], pick: Callable[[Reading], float | None], scale: float
) -> list[float | None]:
    means: list[float | None] = []
    for group in groups:
        total = seconds = 0.0
        for reading in group:
            if (value := pick(reading)) is not None:
                total += value * reading.seconds
                seconds += reading.seconds
        means.append(round(scale * total / seconds, 2) if seconds else None)
    return means


def _card(record: Record, card: Gpu, steps: _Steps) -> Chart:
    groups = _grouped([reading for reading in record.readings if reading.card == card.index])
    extents, busy = _extents(groups), _means(groups, lambda reading: reading.utilization, 100)
    series, note = [], ""
    if any(value is not None for value in busy):
        shared = record.utilization_estimated and card.other_processes
        series.append(Series("busy, with other processes" if shared else "busy", LOAD_COLOUR, "area", busy))
    elif record.utilization_estimated and record.model.device == f"cuda:{card.index}" and steps:
        extents = extents or list(steps)
        series.append(Series("busy, estimated", LOAD_COLOUR, "area", [_estimate(steps, *each) for each in extents]))
    elif groups or record.outcome != "running":
        note = "a MIG slice does not report its utilization" if card.mig else "utilization is not reported"
    if card.memory_bytes and groups:
        memory = _means(groups, lambda reading: reading.memory_bytes, 100 / card.memory_bytes)
        series.append(Series(f"memory, of {size(card.memory_bytes)}", MEMORY_COLOUR, "dashes", memory))
    return _chart(record, f"GPU {card.index}" if len(record.cards) > 1 else "GPU", "%", 100, extents, series, note)


def _estimate(steps: _Steps, start_s: float, end_s: float) -> float | None:
    """The percentage of this stretch in which the events found work queued."""
    total = next((total for (left, right), total in steps.items() if left <= (start_s + end_s) / 2 <= right), None)
    return round(min(100.0, 100 * sum(total.busy.values()) / total.seconds), 1) if total and total.seconds else None


def _cpu(record: Record) -> Chart:
    groups = _grouped([reading for reading in record.readings if reading.cpu_cores is not None])
    busy = _means(groups, lambda reading: reading.cpu_cores, 1)
    top = _round_up(max([record.machine.cores or 1, *(0.9 * value for value in busy if value)]))
    return _chart(record, "CPU", "cores", top, _extents(groups), [Series("cores busy", LOAD_COLOUR, "area", busy)])


def _step_totals(record: Record) -> _Steps:
    """A span with no timed step has no breakdown, so it joins its neighbour."""
    stage = main_stage(record)
    spans = sorted((span for span in record.spans if span.stage == stage and span.steps), key=lambda s: s.start_s)
    each = math.ceil(len(spans) / MOST_POINTS)
    groups: list[list[Span]] = []
    for span in spans:
        if groups and (len(groups[-1]) < each or not span.sampled or not any(s.sampled for s in groups[-1])):
            groups[-1].append(span)
        else:
            groups.append([span])
    return {(group[0].start_s, group[-1].start_s + group[-1].seconds): Totals.of(group) for group in groups}


def _steps(record: Record, steps: _Steps) -> Chart:
    totals = steps.values()
    longest_s = max((total.seconds / total.steps for total in totals), default=0.0)
    scale, unit = (1, "s") if longest_s >= 2 else (1000, "ms")
    series = [
        Series(phase, COLOURS[phase], "stack", [round(scale * t.phases[phase] / t.steps, 4) for t in totals])
        for phase in PHASES
        if phase != "communication" or any(total.phases[phase] for total in totals)
    ]
    note = "by phase" if steps else "no steps yet" if record.outcome == "running" else "no steps were seen"
    return _chart(record, "Time per step", unit, _round_up(scale * longest_s), list(steps), series, note)
