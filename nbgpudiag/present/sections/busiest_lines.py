"""The Lines section: the lines of the user's code that took the most time, file by file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nbgpudiag.present.phases import VISIBLE_SHARE
from nbgpudiag.present.table import Bar, Code, Row, Table
from nbgpudiag.record.model import LineSample, Location
from nbgpudiag.record.results import Report

# These limits trade detail against the section's height and the saved report's size.
MAX_MAIN_LINES = 20
MAX_WORKER_LINES = 8
CONTEXT_LINES = 2  # shown above and below each timed line
MAX_CODE_CHARS = 160

_HEAD = ("Line", "Time", "Code")
_SHARES_NOTE = "Shares are of the whole run."
_SHARES_NOTE_WITH_WORKERS = "Shares are of the whole run, and in workers of all the workers' time."
_GPU_NOTE = "This is where Python spent its time. A line such as loss.item() also waits for earlier GPU work."


class TimedLine(NamedTuple):
    """A line of code, and the time that the stack samples found in it."""

    location: Location
    seconds_by_phase: dict[str, float]

    @property
    def seconds(self) -> float:
        return sum(self.seconds_by_phase.values())


def find_busiest(samples: Iterable[LineSample], limit: int) -> list[TimedLine]:
    """Add up the samples by line, and return the `limit` lines with the most time, the busiest first."""
    by_location: dict[Location, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for sample in samples:
        if sample.location:
            by_location[sample.location][sample.phase] += sample.seconds
    lines = [TimedLine(location, seconds) for location, seconds in by_location.items()]
    lines.sort(key=lambda line: line.seconds, reverse=True)
    return lines[:limit]


def build_tables(report: Report, sources: Mapping[str, str]) -> list[Table]:
    """A listing for each file: first for the main process, then for the DataLoader workers."""
    record = report.record
    in_main = [sample for sample in record.samples if not sample.worker]
    main_lines = find_busiest(in_main, MAX_MAIN_LINES)
    tables = _list_by_file(main_lines, record.wall_s, sources)

    in_workers = [sample for sample in record.samples if sample.worker]
    worker_lines = find_busiest(in_workers, MAX_WORKER_LINES)
    workers_s = sum(sample.seconds for sample in in_workers)
    tables += _list_by_file(worker_lines, workers_s, sources, title_suffix=", in DataLoader workers")

    if tables:
        notes = [_SHARES_NOTE_WITH_WORKERS if worker_lines else _SHARES_NOTE]
        if record.on_gpu:
            notes.append(_GPU_NOTE)
        tables.append(Table(note=" ".join(notes)))
    return tables


def _list_by_file(
    lines: Iterable[TimedLine],
    whole_s: float,
    sources: Mapping[str, str],
    title_suffix: str = "",
) -> list[Table]:
    by_file: dict[str, dict[int, TimedLine]] = defaultdict(dict)
    for line in lines:
        if line.seconds >= VISIBLE_SHARE * whole_s:
            location = line.location
            by_file[location.file][location.line] = line

    tables = []
    for file, timed in by_file.items():
        rows = _list_with_context(timed, whole_s, sources.get(file, ""))
        tables.append(Table(file + title_suffix, _HEAD, rows))
    return tables


def _list_with_context(timed: Mapping[int, TimedLine], whole_s: float, source: str) -> list[Row]:
    """The timed lines in order, among their neighbours where the source is at hand."""
    context = _find_context(source, list(timed))
    rows: list[Row] = []
    for number in sorted({*context, *timed}):
        code = context.get(number, "")
        time: Bar | str = ""
        if line := timed.get(number):
            time = Bar.from_seconds(line.seconds_by_phase, whole_s)
            # The source has the line's indentation, but the recorded text is what ran.
            if line.location.source.strip() not in code:
                code = line.location.source
        rows.append((str(number), time, Code(code[:MAX_CODE_CHARS])))
    return rows


def _find_context(source: str, timed_numbers: list[int]) -> dict[int, str]:
    """The non-blank lines of `source` that are near a timed line, by number."""
    context = {}
    for number, code in enumerate(source.splitlines(), start=1):
        is_near = any(abs(number - timed) <= CONTEXT_LINES for timed in timed_numbers)
        if is_near and code.strip():
            context[number] = code
    return context
