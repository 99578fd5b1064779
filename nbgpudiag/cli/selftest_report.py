"""Judging the self-test's figures, and wording its report in Markdown."""

from __future__ import annotations

import platform
import statistics
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from nbgpudiag.cli.known_loops import UTILIZATION
from nbgpudiag.record.model import Record
from nbgpudiag.record.units import UNKNOWN, counted, percent
from nbgpudiag.version import __version__

# The accuracy that the manual claims, as differences between shares.
PHASE_TOLERANCE = 0.03
UTILIZATION_TOLERANCE = 0.05

Shares = Mapping[str, float | None]  # by phase, and for `UTILIZATION`
Judgement = Literal["ok", "WRONG", "unknown"]

_HEADINGS = ("Loop", "Figure", "True", "nbgpudiag", "torch.profiler", "Result")


class LoopFigures(NamedTuple):
    """What one known loop really did, and what nbgpudiag and `torch.profiler` saw of it."""

    name: str
    true_steps: int
    measured_steps: int
    true: Mapping[str, float]
    measured: Shares
    traced: Shares  # empty where the profiler does not work
    utilization_estimated: bool


class FigureRow(NamedTuple):
    """One row of the report's table, in the order of `_HEADINGS`."""

    loop: str
    figure: str
    true: str
    measured: str
    traced: str
    result: Judgement


class OverheadRounds(NamedTuple):
    """The seconds a step in alternating rounds. The first and the last round are plain ones."""

    plain_s: Sequence[float]
    measured_s: Sequence[float]


def judge_loop(loop: LoopFigures) -> list[FigureRow]:
    """Return a row for the count of steps, which must be exact, and one for each share whose truth is known."""
    steps_row = FigureRow(
        loop=loop.name,
        figure="steps",
        true=str(loop.true_steps),
        measured=str(loop.measured_steps),
        traced=UNKNOWN,
        result="ok" if loop.measured_steps == loop.true_steps else "WRONG",
    )
    return [steps_row, *(_judge_share(loop, figure) for figure in loop.true)]


def _judge_share(loop: LoopFigures, figure: str) -> FigureRow:
    true = loop.true[figure]
    measured = loop.measured[figure]
    tolerance = UTILIZATION_TOLERANCE if figure == UTILIZATION else PHASE_TOLERANCE
    result: Judgement = "unknown"
    if measured is not None:
        result = "ok" if abs(measured - true) <= tolerance else "WRONG"
    label = figure
    if figure == UTILIZATION and loop.utilization_estimated:
        label += ", estimated"
    return FigureRow(loop.name, label, percent(true), percent(measured), percent(loop.traced.get(figure)), result)


def count_wrong(rows: Sequence[FigureRow]) -> int:
    """Return how many figures are out of tolerance."""
    return [row.result for row in rows].count("WRONG")


def describe_machine(record: Record) -> str:
    """Return one line with the GPUs in use, the cores, the system and the packages' versions."""
    parts = [f"{gpu.name} (MIG)" if gpu.mig else gpu.name for gpu in record.cards if gpu.in_use]
    if not parts:
        parts.append("no GPU")
    cores = record.machine.cores
    parts.append(counted(cores, "usable core") if cores else "cores unknown")
    parts.append(platform.platform())
    versions = {"nbgpudiag": __version__, **record.machine.versions}
    parts += [f"{package} {version}" for package, version in versions.items()]
    return ", ".join(parts)


def format_figures(rows: Sequence[FigureRow]) -> str:
    """Return the rows as a Markdown table whose columns also line up as plain text."""
    widths = [max(len(cell) for cell in column) for column in zip(_HEADINGS, *rows)]
    rule = ["-" * width for width in widths]
    lines = []
    for row in (_HEADINGS, rule, *rows):
        cells = " | ".join(cell.ljust(width) for cell, width in zip(row, widths))
        lines.append(f"| {cells} |")
    return "\n".join(lines)


def describe_overhead(rounds: OverheadRounds) -> str:
    """Return a sentence on the overhead. Each measured round is compared with the two plain ones beside it."""
    overheads = []
    for before_s, measured_s, after_s in zip(rounds.plain_s, rounds.measured_s, rounds.plain_s[1:]):
        plain_s = (before_s + after_s) / 2
        overheads.append(measured_s / plain_s - 1)
    low, middle, high = statistics.quantiles(overheads)
    step_ms = 1000 * statistics.median(rounds.plain_s)
    return (
        f"Overhead on a step of {step_ms:.2f} ms: {100 * middle:.1f} % "
        f"(quartiles {100 * low:.1f} to {100 * high:.1f}, {len(overheads)} rounds)."
    )


def describe_verdict(wrong_count: int) -> str:
    """Return the report's last line."""
    limits = f"{100 * PHASE_TOLERANCE:.0f} points for a phase, {100 * UTILIZATION_TOLERANCE:.0f} for utilization"
    if not wrong_count:
        return f"All known figures are within tolerance ({limits})."
    return f"{counted(wrong_count, 'figure')} out of tolerance ({limits}). If the machine was idle, please report this."
