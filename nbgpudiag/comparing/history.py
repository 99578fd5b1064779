"""The runs of each cell of a notebook. It keeps a few numbers and words of each run, and nothing of the user's."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import NamedTuple

from nbgpudiag.comparing.conditions import PARAMETERS
from nbgpudiag.comparing.differences import is_edited
from nbgpudiag.comparing.judgement import judge
from nbgpudiag.comparing.pace import Pace, measure_pace
from nbgpudiag.record.comparison import PastRun, RunChange
from nbgpudiag.record.model import Record
from nbgpudiag.record.ranks import throughput

MAX_CELLS = 100  # far more than a notebook profiles; those not run for longest are forgotten
MAX_RUNS = 8  # of a cell, which is a short table
# Without an id, two texts are one cell if they share this part of their lines, in order.
SAME_CELL = 0.8
# Any two training loops share some lines, so with less in common the model must be of the same size too.
SAME_CELL_AND_MODEL = 0.5


class Entry(NamedTuple):
    """What a cell's history says once a run is added."""

    since_last: RunChange | None
    runs: tuple[PastRun, ...]  # oldest first, and the new one last


@dataclass(eq=False)
class _CellRuns:
    latest: Pace
    baseline: Pace  # of the latest run that had steps to compare, or else of the first
    baseline_number: int = 1
    runs: deque[PastRun] = field(default_factory=lambda: deque(maxlen=MAX_RUNS))


class History:
    """The latest runs of the cells that have been profiled."""

    def __init__(self) -> None:
        self._cells: deque[_CellRuns] = deque(maxlen=MAX_CELLS)  # the one run last is last

    def add(self, record: Record, finding: str) -> Entry:
        """Add a run under its cell, with the title of its verdict, and compare it with the one before."""
        pace = measure_pace(record)
        cell = self._find_cell(pace)
        change = None
        number = 1
        if cell:
            self._cells.remove(cell)
            number = cell.runs[-1].number + 1
            name = "the last run" if cell.baseline_number == number - 1 else f"run {cell.baseline_number}"
            change = judge(cell.baseline, pace, name)
        else:
            cell = _CellRuns(latest=pace, baseline=pace)
        self._cells.append(cell)
        row = PastRun(
            number=number,
            outcome=record.outcome,
            wall_s=record.wall_s,
            finding=finding,
            throughput=throughput(record) if pace.is_measured else None,
            edited=bool(is_edited(cell.latest, pace)),
            verdict=change.verdict if change else None,
            speedup=change.speedup if change else None,
        )
        cell.runs.append(row)
        cell.latest = pace
        if pace.is_measured or not cell.baseline.is_measured:  # a run that a typo ended does not hide the one before
            cell.baseline = pace
            cell.baseline_number = number
        return Entry(change, tuple(cell.runs))

    def _find_cell(self, pace: Pace) -> _CellRuns | None:
        newest_first = list(reversed(self._cells))
        best = max(newest_first, key=lambda cell: _match(cell, pace), default=None)
        return best if best and _match(best, pace) else None


def _match(cell: _CellRuns, pace: Pace) -> float:
    """Return how alike a run is to a cell's latest one, or 0 if it is of another cell."""
    old = cell.latest.cell
    new = pace.cell
    if not old or not new:
        return 0.0
    if old.id or new.id:
        return float(old.id == new.id)
    likeness = SequenceMatcher(None, old.line_digests, new.line_digests, autojunk=False).ratio()
    sizes = {cell.baseline.conditions.get(PARAMETERS), pace.conditions.get(PARAMETERS)} - {None}
    least = SAME_CELL if len(sizes) > 1 else SAME_CELL_AND_MODEL
    return likeness if likeness >= least else 0.0
