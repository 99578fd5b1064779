"""`load()`: opening a saved run, a `torch.profiler` trace, or a folder with one of either for each rank."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nbgpudiag.comparison import Comparison
from nbgpudiag.record import files, ranks, storage
from nbgpudiag.record.files import BadFile
from nbgpudiag.record.model import Rank, RankId, Record
from nbgpudiag.record.results import Report
from nbgpudiag.run import Run

_HEAD_CHARS = 1 << 20  # a saved run or a trace can be recognized well within this
_MAX_ERRORS_NOTED = 3  # a large job's files may all fail for one reason
# A trace is an object with "traceEvents", or else a bare array of events, each of which has a "ph".
_TRACE_HEAD = re.compile(r'"traceEvents"\s*:|\A\s*\[\s*\{[^\]]{0,2000}"ph"\s*:')
_RANK_FILE_NAME = re.compile(r"rank[-_]?(?P<rank>\d{1,5})\.json(\.gz)?")


class _RankFile(NamedTuple):
    """One rank's file, with only a summary of its record: a large job's records would not all fit in memory."""

    path: Path
    rank_id: RankId
    summary: Rank


def load(path: str | os.PathLike[str]) -> Run:
    """Open a saved run, a `torch.profiler` trace, or a folder with one of either for each rank.

    Raises OSError if `path` cannot be read, and a ValueError that names the cause if it cannot be understood.
    """
    source = Path(path).expanduser()
    report = Report(merge_folder(source), ()) if source.is_dir() else _read_file(source)
    record = report.record
    if record.outcome == "running":
        record = replace(record, outcome="interrupted", error="This was saved while the job ran; its end is missing.")
    run = Run(record)
    run.experiments += report.experiments
    run.history = report.history
    if report.since_last:
        run.since_last = Comparison(report.since_last)
    if report.findings:
        run.findings = list(report.findings)
    return run


def merge_folder(folder: Path, *, ended: bool = True) -> Record:
    """Return one record for the ranks of the job that wrote to `folder` last. Raises `BadFile` if there are none.

    A file that cannot be read is left out, with a note. If the job has `ended`, a rank whose file says that it is
    still running counts as lost.
    """
    rank_files, errors = _read_rank_files(folder, ended=ended)
    if not rank_files:
        advice = errors[0] if errors else "To open one run or trace, give the file's own name."
        raise BadFile(f"{folder} holds no rank's run. {advice}")

    newest = rank_files[-1].rank_id
    files_by_rank = {file.rank_id.rank: file for file in rank_files if _is_same_job(file.rank_id, newest)}
    summaries = [file.summary for file in files_by_rank.values()]
    if all(summary.outcome == "lost" for summary in summaries):  # no rank has ended, so the job may still be running
        summaries = [replace(summary, outcome="running") for summary in summaries]

    def read_record(rank: int) -> Record:
        return _read_file(files_by_rank[rank].path).record

    merged = ranks.merge(summaries, newest.world_size, read_record)
    notes = [f"Left out: {error}" for error in errors[:_MAX_ERRORS_NOTED]]
    stale_count = len(rank_files) - len(files_by_rank)
    if stale_count:
        notes.append(f"Left out: {stale_count} of the folder's files, from an earlier job or trace.")
    return replace(merged, notes=(*merged.notes, *notes))


def _read_rank_files(folder: Path, *, ended: bool) -> tuple[list[_RankFile], list[str]]:
    """Return the folder's files that belong to a rank, oldest first, and the errors of those that cannot be read."""
    rank_files = []
    errors = []
    for path in _json_files_oldest_first(folder):
        try:
            record = _read_file(path, steps=False).record
        except (BadFile, OSError) as error:
            errors.append(str(error))
            continue
        rank_id = _rank_of(path, record)
        if rank_id:
            summary = ranks.summarize(rank_id, record, ended=ended)
            rank_files.append(_RankFile(path, rank_id, summary))
    return rank_files, errors


def _json_files_oldest_first(folder: Path) -> list[Path]:
    visible = [*folder.glob("[!.]*.json"), *folder.glob("[!.]*.json.gz")]
    paths = [path for path in visible if path.is_file()]
    return sorted(paths, key=lambda path: (path.stat().st_mtime_ns, path.name))


def _is_same_job(one: RankId, other: RankId) -> bool:
    return one.job == other.job and one.world_size == other.world_size


def _rank_of(path: Path, record: Record) -> RankId | None:
    """Return the rank that a file belongs to, or None if it is not one rank's.

    The file's name overrules its record, so that runs saved one by one can be put in a folder by hand.
    """
    named = _RANK_FILE_NAME.fullmatch(path.name)
    if named:
        saved_id = record.member or RankId(rank=0, world_size=1)
        rank_id = replace(saved_id, rank=int(named["rank"]))
    elif record.member and not record.ranks:
        rank_id = record.member
    else:
        return None
    return rank_id if 0 <= rank_id.rank < ranks.MAX_RANKS else None


def _read_file(path: Path, *, steps: bool = True) -> Report:
    """Read a saved run or a trace. Without `steps`, a saved run's table of steps is skipped."""
    with files.reading(path) as text:
        head = text.read(_HEAD_CHARS)
    if storage.is_report(head):
        return storage.read(path, steps=steps)
    if _TRACE_HEAD.search(head):
        from nbgpudiag.traces.chrome_format import read_trace
        from nbgpudiag.traces.to_record import trace_to_record

        return Report(trace_to_record(read_trace(path)), ())
    if not head.strip():
        raise BadFile(f"{path} is empty.")
    raise BadFile(f"{path} is not a run saved by nbgpudiag or a torch.profiler trace, or else it is cut short.")
