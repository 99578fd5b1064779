"""The data of the charts over time. Bokeh draws them in the live panel, and `svg` everywhere else."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from nbgpudiag.present.phases import COLOURS
from nbgpudiag.present.summary import gpus_in_use
from nbgpudiag.record.model import PHASES, Gpu, Reading, Record, Span
from nbgpudiag.record.totals import Totals, main_stage
from nbgpudiag.record.units import size

LOAD_COLOUR = "#8a6de9"
MEMORY_COLOUR = "#80868b"
MAX_BINS = 60  # about 7 pixels each; this bounds an update's cost and the saved report's size
MAX_GPU_CHARTS = 8  # a full node's worth

# An axis changes to a larger unit where its labels would grow long.
HOURS_ABOVE_S = 7200
MINUTES_ABOVE_S = 300
STEP_IN_SECONDS_FROM_S = 2
SHORTEST_AXIS_S = 0.01  # a run that has just begun still needs an axis, and one with short labels
CPU_PEAK_IN_VIEW = 0.9  # a reading a little over the job's cores is cut off, so that it does not stretch the axis
_TIDY_TOPS = (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10)  # each also halves into a tidy label
_ROUNDING_SLACK = 0.999999  # so that a floating-point error does not raise a tidy value to the next one


@dataclass(frozen=True)
class Series:
    """One quantity in a chart, with a value for each bin; None where it is unknown."""

    name: str
    colour: str
    shape: Literal["area", "dashes", "stack"]
    values: list[float | None]


@dataclass(frozen=True)
class Chart:
    """Series over shared bins of time. assets/panel.js reads these fields by name.

    Bin `i` lasts from `left[i]` to `right[i]`, and the time axis from 0 to `end`, all in `time_unit`.
    The value axis runs from 0 to `top`, in `unit`.
    """

    title: str
    unit: str
    top: float
    time_unit: str
    end: float
    left: list[float]
    right: list[float]
    series: list[Series]
    note: str = ""


class _Bin(NamedTuple):
    """The part of the run that one value of a series covers."""

    start_s: float
    end_s: float


_StepTotals = dict[_Bin, Totals]
_ReadingGroups = list[Sequence[Reading]]  # the readings of each bin


def build_charts(record: Record) -> list[Chart]:
    """A chart for each GPU in use, or else for the CPU; and one of the steps."""
    gpus = gpus_in_use(record) or record.cards[:1]
    steps = _bin_steps(record)
    charts = [_gpu_chart(record, gpu, steps) for gpu in gpus[:MAX_GPU_CHARTS]]
    if not charts:
        charts.append(_cpu_chart(record))
    charts.append(_step_chart(record, steps))
    return charts


def _gpu_chart(record: Record, gpu: Gpu, steps: _StepTotals) -> Chart:
    """Utilization and memory. Where NVML gives no utilization, the estimate from CUDA events is drawn."""
    groups = _group_readings([reading for reading in record.readings if reading.card == gpu.index])
    bins = _bins_of(groups)
    busy = _average(groups, lambda reading: reading.utilization, scale=100)
    holds_model = record.model.device == f"cuda:{gpu.index}"
    series = []
    note = ""
    if any(value is not None for value in busy):
        is_shared = record.utilization_estimated and gpu.other_processes
        name = "busy, with other processes" if is_shared else "busy"
        series.append(Series(name, LOAD_COLOUR, "area", busy))
    elif record.utilization_estimated and holds_model and steps:
        bins = bins or list(steps)
        estimates = [_estimate_busy_percent(steps, time_bin) for time_bin in bins]
        series.append(Series("busy, estimated", LOAD_COLOUR, "area", estimates))
    elif groups or record.outcome != "running":
        note = "a MIG slice does not report its utilization" if gpu.mig else "utilization is not reported"

    if gpu.memory_bytes and groups:
        used = _average(groups, lambda reading: reading.memory_bytes, scale=100 / gpu.memory_bytes)
        series.append(Series(f"memory, of {size(gpu.memory_bytes)}", MEMORY_COLOUR, "dashes", used))
    title = f"GPU {gpu.index}" if len(record.cards) > 1 else "GPU"
    return _place_on_time_axis(record, bins, series, title=title, unit="%", top=100, note=note)


def _estimate_busy_percent(steps: _StepTotals, time_bin: _Bin) -> float | None:
    """The percentage of the time in which CUDA events found work queued, for the steps at the bin's middle."""
    middle_s = (time_bin.start_s + time_bin.end_s) / 2
    for step_bin, totals in steps.items():
        if step_bin.start_s <= middle_s <= step_bin.end_s:
            if not totals.seconds:
                return None
            percentage = 100 * sum(totals.busy.values()) / totals.seconds
            return round(min(100.0, percentage), 1)
    return None


def _cpu_chart(record: Record) -> Chart:
    groups = _group_readings([reading for reading in record.readings if reading.cpu_cores is not None])
    busy = _average(groups, lambda reading: reading.cpu_cores, scale=1)
    peak = max((value for value in busy if value), default=0.0)
    available = record.machine.cores or 1
    top = _round_up(max(available, CPU_PEAK_IN_VIEW * peak))
    series = [Series("cores busy", LOAD_COLOUR, "area", busy)]
    return _place_on_time_axis(record, _bins_of(groups), series, title="CPU", unit="cores", top=top)


def _step_chart(record: Record, steps: _StepTotals) -> Chart:
    """The mean time of a step, stacked by phase."""
    longest_s = max((totals.seconds / totals.steps for totals in steps.values()), default=0.0)
    if longest_s >= STEP_IN_SECONDS_FROM_S:
        unit = "s"
        units_per_s = 1
    else:
        unit = "ms"
        units_per_s = 1000

    series = []
    for phase in PHASES:
        if phase == "communication" and not any(totals.phases[phase] for totals in steps.values()):
            continue  # only a distributed job has this phase
        values: list[float | None] = []
        for totals in steps.values():
            values.append(round(units_per_s * totals.phases[phase] / totals.steps, 4))
        series.append(Series(phase, COLOURS[phase], "stack", values))

    if steps:
        note = "by phase"
    elif record.outcome == "running":
        note = "no steps yet"
    else:
        note = "no steps were seen"
    top = _round_up(units_per_s * longest_s)
    return _place_on_time_axis(record, list(steps), series, title="Time per step", unit=unit, top=top, note=note)


def _bin_steps(record: Record) -> _StepTotals:
    """Add up the spans of the loop's main stage in at most `MAX_BINS` bins."""
    stage = main_stage(record)
    spans = [span for span in record.spans if span.stage == stage and span.steps]
    spans.sort(key=lambda span: span.start_s)
    spans_per_bin = math.ceil(len(spans) / MAX_BINS)

    groups: list[list[Span]] = []
    for span in spans:
        if not groups or _begins_new_bin(span, groups[-1], spans_per_bin):
            groups.append([])
        groups[-1].append(span)

    steps = {}
    for group in groups:
        first = group[0]
        last = group[-1]
        steps[_Bin(first.start_s, last.start_s + last.seconds)] = Totals.of(group)
    return steps


def _begins_new_bin(span: Span, current_bin: list[Span], spans_per_bin: int) -> bool:
    """A span with no timed step has no breakdown by phase, so it shares a bin with a span that has one."""
    if len(current_bin) < spans_per_bin or not span.sampled:
        return False
    return any(earlier.sampled for earlier in current_bin)


def _group_readings(readings: Sequence[Reading]) -> _ReadingGroups:
    per_bin = max(1, math.ceil(len(readings) / MAX_BINS))
    starts = range(0, len(readings), per_bin)
    return [readings[start : start + per_bin] for start in starts]


def _bins_of(groups: _ReadingGroups) -> list[_Bin]:
    bins = []
    for group in groups:
        first = group[0]
        last = group[-1]
        start_s = max(0.0, first.time_s - first.seconds)
        bins.append(_Bin(start_s, last.time_s))
    return bins


def _average(
    groups: Iterable[Sequence[Reading]],
    get_value: Callable[[Reading], float | None],
    *,
    scale: float,
) -> list[float | None]:
    """Each group's time-weighted mean, multiplied by `scale`; None for a group with no known value."""
    means: list[float | None] = []
    for group in groups:
        weighted_sum = 0.0
        covered_s = 0.0
        for reading in group:
            value = get_value(reading)
            if value is not None:
                weighted_sum += value * reading.seconds
                covered_s += reading.seconds
        if covered_s:
            means.append(round(scale * weighted_sum / covered_s, 2))
        else:
            means.append(None)
    return means


def _round_up(value: float) -> float:
    """The next number that halves into a tidy axis label."""
    power = 1.0
    if value > 0:
        power = 10.0 ** math.floor(math.log10(value))
    tops = (top * power for top in _TIDY_TOPS)
    return next(top for top in tops if top >= value * _ROUNDING_SLACK)


def _place_on_time_axis(
    record: Record,
    bins: Sequence[_Bin],
    series: list[Series],
    *,
    title: str,
    unit: str,
    top: float,
    note: str = "",
) -> Chart:
    time_unit, unit_s = _choose_time_unit(record.wall_s)

    def convert(seconds: float) -> float:
        return round(seconds / unit_s, 4)  # more digits would only lengthen each update

    return Chart(
        title=title,
        unit=unit,
        top=top,
        time_unit=time_unit,
        end=convert(max(record.wall_s, SHORTEST_AXIS_S)),
        left=[convert(time_bin.start_s) for time_bin in bins],
        right=[convert(time_bin.end_s) for time_bin in bins],
        series=series,
        note=note,
    )


def _choose_time_unit(wall_s: float) -> tuple[str, int]:
    """The unit's symbol, and its length in seconds."""
    if wall_s > HOURS_ABOVE_S:
        return "h", 3600
    if wall_s > MINUTES_ABOVE_S:
        return "min", 60
    return "s", 1
