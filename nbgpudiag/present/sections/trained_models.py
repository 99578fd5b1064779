"""The Models section: each model's figures, where a run trained several one after another."""

from __future__ import annotations

from collections.abc import Mapping

from nbgpudiag.present.table import Bar, Code, Row, Table
from nbgpudiag.record.model import TrainedModel
from nbgpudiag.record.results import Report
from nbgpudiag.record.units import UNKNOWN, counted, duration, number, size

MAX_ROWS = 12  # a ten-fold cross-validation and a final model fit; more would crowd the report

_HEAD = ("", "Model", "Parameters", "Batch", "Steps", "A step", "Samples/s", "GPU memory", "Time")


def build_tables(report: Report, sources: Mapping[str, str]) -> list[Table]:
    """One row for each model, in order. Of many, those that took longest."""
    record = report.record
    if len(record.models) < 2:
        return []
    listed = [(index, model) for index, model in enumerate(record.models) if model.count == 1]
    longest = sorted(listed, key=lambda item: item[1].seconds, reverse=True)[:MAX_ROWS]
    rows = [_row(index, model, record.wall_s) for index, model in sorted(longest, key=lambda item: item[0])]

    count = sum(model.count for model in record.models)
    note = "The figures above this section are over all of them."
    if len(rows) < count:
        note += f" These {len(rows)} took longest; run.models has more."
    return [Table(f"{counted(count, 'model')} were trained, one after another", _HEAD, rows, note)]


def _row(index: int, model: TrainedModel, wall_s: float) -> Row:
    return (
        str(index),
        Code(model.name or UNKNOWN),
        number(model.parameters),
        _whole_number(model.batch_size),
        _whole_number(model.steps),
        duration(model.step_s),
        number(model.throughput),
        size(model.gpu_bytes),
        Bar.from_seconds({"model": model.seconds}, wall_s),
    )


def _whole_number(value: int | None) -> str:
    return UNKNOWN if value is None else f"{value:,}"
