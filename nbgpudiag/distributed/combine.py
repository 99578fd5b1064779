"""Making one record from a parent's own and those of the ranks that it forked."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from nbgpudiag.record import ranks
from nbgpudiag.record.model import Rank, RankId, Record, Span


class _RankProcess(NamedTuple):
    pid: int
    rank_id: RankId
    record: Record


class StepTotals(NamedTuple):
    """Compares by training steps first."""

    training: int
    all: int


def count_steps(record: Record) -> StepTotals:
    training = sum(span.steps for span in record.spans if span.stage == "training")
    return StepTotals(training, sum(span.steps for span in record.spans))


def combine(parent: Record, reports: Mapping[int, Record], exit_codes: Mapping[int, int]) -> Record:
    """The ranks' record in place of the parent's, or the parent's if no rank has reported.

    `reports` and `exit_codes` are by process id. The parent may be a rank too.
    """
    processes = _process_of_each_rank({**reports, os.getpid(): parent})
    if not reports or not processes:
        return parent

    ended = parent.outcome != "running"
    summaries = [_summarize(process, exit_codes.get(process.pid), ended) for _, process in sorted(processes.items())]
    world_size = max(process.rank_id.world_size for process in processes.values())
    merged = ranks.merge(summaries, world_size, lambda rank: processes[rank].record)

    notes = [*merged.notes, *parent.notes]
    if len(reports) > len(processes):
        notes.append("Ranks were started more than once; those that trained longest are shown.")
    if not parent.member and any(span.stage == "training" for span in parent.spans):
        notes.append("The cell's own process also trained, and its steps are not shown.")

    # A rank's own error says more than the launcher's report of it.
    rank_failed = merged.outcome == "failed" and parent.outcome in ("finished", "failed")
    ending = merged if rank_failed else parent
    merged = replace(
        merged,
        outcome=ending.outcome,
        error=ending.error,
        failure=ending.failure,
        notes=tuple(dict.fromkeys(notes)),
    )
    return _on_clock_of(parent, merged)


def _process_of_each_rank(records: Mapping[int, Record]) -> dict[int, _RankProcess]:
    """Lightning forks again for each of `fit` and `test`, so a rank's process with the most steps is chosen."""
    processes = {}
    for pid in sorted(records, key=lambda pid: count_steps(records[pid])):
        record = records[pid]
        if record.member:
            processes[record.member.rank] = _RankProcess(pid, record.member, record)
    return processes


def _summarize(process: _RankProcess, exit_code: int | None, parent_ended: bool) -> Rank:
    rank = ranks.summarize(process.rank_id, process.record, ended=parent_ended or exit_code is not None)
    if rank.outcome != "lost":
        return rank
    if exit_code is not None:
        return replace(rank, error=_describe_exit(exit_code))
    if any(child.pid == process.pid for child in multiprocessing.active_children()):
        return replace(rank, outcome="interrupted", error="It was still running when the measurement ended.")
    return replace(rank, error=None)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit status {code}"
    try:
        return f"killed by {signal.Signals(-code).name}"
    except ValueError:  # a real-time signal has no name
        return f"killed by signal {-code}"


def _on_clock_of(parent: Record, rank: Record) -> Record:
    """The rank's record with the parent's start and length. The time before and after it lies outside the loop."""
    wall_s = max(parent.wall_s, rank.wall_s)
    started_later_s = (rank.started_at or 0.0) - (parent.started_at or 0.0)
    lead_s = min(wall_s - rank.wall_s, max(0.0, started_later_s))

    spans = [Span("outside", 0.0, lead_s)]
    spans += [replace(span, start_s=span.start_s + lead_s) for span in rank.spans]
    if parent.outcome != "running":
        end_s = sum(span.seconds for span in spans)
        spans.append(Span("outside", end_s, max(0.0, wall_s - end_s)))

    gpu_utilization = rank.gpu_utilization
    if gpu_utilization:
        gpu_utilization *= rank.wall_s / wall_s
    return replace(
        rank,
        wall_s=wall_s,
        started_at=parent.started_at,
        spans=tuple(_with_phase(span) for span in spans),
        readings=tuple(replace(reading, time_s=reading.time_s + lead_s) for reading in rank.readings),
        samples=tuple(replace(sample, mean_time_s=sample.mean_time_s + lead_s) for sample in rank.samples),
        gpu_utilization=gpu_utilization,
    )


def _with_phase(span: Span) -> Span:
    """Time outside the loop counts as `other`, unless its phases were measured."""
    if span.stage == "outside" and not span.sampled:
        return replace(span, sampled={"other": span.seconds})
    return span
