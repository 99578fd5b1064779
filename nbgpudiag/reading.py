"""`load()`: a saved run, a `torch.profiler` trace, or a folder with one of either for each rank."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from nbgpudiag.record import files, ranks, storage
from nbgpudiag.record.files import BadFile
from nbgpudiag.record.model import RankId, Record
from nbgpudiag.record.results import Report
from nbgpudiag.run import Run

_HEAD_CHARS = 1 << 20  # either kind of file names itself well within this


def load(path: str | os.PathLike[str]) -> Run:
    """Raises OSError if `path` cannot be read, and a ValueError that names the cause if it cannot be understood."""
    source = Path(path).expanduser()
    report = Report(merge_folder(source), ()) if source.is_dir() else _read(source)
    record = report.record
    if record.outcome == "running":
        record = replace(record, outcome="interrupted", error="This was saved while the job ran; its end is missing.")
    run = Run(record)
    run.experiments += report.experiments
    if report.findings:
        run.findings = list(report.findings)
    return run


def merge_folder(folder: Path, *, ended: bool = True) -> Record:
    """The ranks of the job that wrote to `folder` last. A file that cannot be read costs its own rank only."""
    paths = [path for pattern in ("[!.]*.json", "[!.]*.json.gz") for path in folder.glob(pattern) if path.is_file()]
    found, faults = [], []
    for path in sorted(paths, key=lambda path: (path.stat().st_mtime_ns, path.name)):
        try:
            record = _read(path, steps=False).record
        except (BadFile, OSError) as error:
            faults.append(str(error))
            continue
        if member := _member(path, record):
            found.append((path, member, ranks.summarize(member, record, ended=ended)))
    if not found:
        advice = faults[0] if faults else "To open one run or trace, give the file's own name."
        raise BadFile(f"{folder} holds no rank's run. {advice}")
    newest = found[-1][1]
    job = {m.rank: (path, rank) for path, m, rank in found if (m.job, m.world_size) == (newest.job, newest.world_size)}
    summaries = [rank for _, rank in job.values()]
    if all(rank.outcome == "lost" for rank in summaries):  # the job may well be running still
        summaries = [replace(rank, outcome="running") for rank in summaries]
    merged = ranks.merge(summaries, newest.world_size, lambda n: _read(job[n][0]).record)
    notes = [f"Left out: {fault}" for fault in faults[:3]]
    if len(job) < len(found):
        notes.append(f"Left out: {len(found) - len(job)} of the folder's files, from an earlier job or trace.")
    return replace(merged, notes=(*merged.notes, *notes))


def _member(path: Path, record: Record) -> RankId | None:
    """A file's name settles its rank, so that runs saved one by one can be put in a folder by hand."""
    if named := re.fullmatch(r"rank[-_]?(\d{1,5})\.json(\.gz)?", path.name):
        member = replace(record.member or RankId(0, 1), rank=int(named[1]))
    elif record.member and not record.ranks:
        member = record.member
    else:
        return None
    return member if 0 <= member.rank < ranks.MAX_RANKS else None


def _read(path: Path, *, steps: bool = True) -> Report:
    with files.reading(path) as text:
        head = text.read(_HEAD_CHARS)
    if storage.is_report(head):
        return storage.read(path, steps=steps)
    if re.search(r'"traceEvents"\s*:|\A\s*\[\s*\{[^\]]{0,2000}"ph"\s*:', head):
        from nbgpudiag.traces.chrome_format import read_trace
        from nbgpudiag.traces.to_record import trace_to_record

        return Report(trace_to_record(read_trace(path)), ())
    if not head.strip():
        raise BadFile(f"{path} is empty.")
    raise BadFile(f"{path} is not a run saved by nbgpudiag or a torch.profiler trace, or else it is cut short.")
