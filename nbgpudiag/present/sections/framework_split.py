"""The Framework section: the time inside `fit()`, split into callbacks, logging, metrics and checkpoints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from nbgpudiag.frameworks.parts import STEPS
from nbgpudiag.present.phases import VISIBLE_SHARE
from nbgpudiag.present.table import Bar, Code, Row, Table
from nbgpudiag.record.results import Report

_HEAD = ("Part", "Class", "Time")
_WAITING = "waiting for the GPU"  # or a progress bar that reads the loss would seem to take most of a healthy loop
_SHARES_NOTE = "Shares are of the whole run."
_GPU_NOTE = "This is where Python spent its time. The GPU may have been at work meanwhile."


def build_tables(report: Report, sources: Mapping[str, str]) -> list[Table]:
    """A table for each framework, with shares of the whole cell's time."""
    record = report.record
    by_framework: dict[str, dict[tuple[str, str], dict[str, float]]] = defaultdict(dict)
    for sample in record.samples:
        if sample.part and not sample.worker:
            kind = _WAITING if sample.phase == "sync" else sample.part.kind
            row = (kind, sample.part.name or "")
            by_phase = by_framework[sample.part.framework].setdefault(row, defaultdict(float))
            by_phase[sample.phase] += sample.seconds

    note = f"{_SHARES_NOTE} {_GPU_NOTE}" if record.on_gpu else _SHARES_NOTE
    tables = []
    for framework, parts in by_framework.items():
        if rows := _list_parts(parts, record.wall_s):
            tables.append(Table(framework, _HEAD, rows, note))
    return tables


def _list_parts(parts: Mapping[tuple[str, str], Mapping[str, float]], whole_s: float) -> list[Row]:
    """The longest part first, and the steps themselves last."""
    seconds = {row: sum(by_phase.values()) for row, by_phase in parts.items()}
    rows: list[Row] = []
    for kind, name in sorted(parts, key=lambda row: (row[0] == STEPS, -seconds[row])):
        if seconds[kind, name] >= VISIBLE_SHARE * whole_s:
            label = kind.removeprefix("the ")
            rows.append((label[0].upper() + label[1:], Code(name), Bar.from_seconds(parts[kind, name], whole_s)))
    return rows
