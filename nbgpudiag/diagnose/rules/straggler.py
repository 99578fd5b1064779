"""`straggler`: one rank of a distributed job holds the others up."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.rank_lag import RankLag, find_lag
from nbgpudiag.diagnose.samples import sum_by_line
from nbgpudiag.record.model import COMPUTE_PHASES, PHASES, Location, Rank, Record
from nbgpudiag.record.ranks import by_speed, name_ranks, own_s
from nbgpudiag.record.results import Finding
from nbgpudiag.record.totals import main_stage
from nbgpudiag.record.units import duration, percent
from nbgpudiag.record.vocabulary import FindingKind

ALSO_SLOW_SHARE = 0.5  # a rank with this share of the straggler's lag is nearer to it than to a typical rank


class _Work(NamedTuple):
    """A part of a step in which a rank can lose time."""

    words: str  # completes "spends longer ..."
    advice: str
    phases: tuple[str, ...]
    explained_by: tuple[FindingKind, ...]  # the findings of the rank's own record that would explain the loss


_LOADING = _Work(
    words="loading data",
    advice="Check its share of the data, and its node's disk and cores.",
    phases=("data",),
    explained_by=(
        FindingKind.SLOW_STORAGE,
        FindingKind.SLOW_LOADING,
        FindingKind.LOADER_OVERHEAD,
        FindingKind.WORKER_RESTARTS,
        FindingKind.CPU_LIMIT,
    ),
)
_COPYING = _Work(
    words="copying to its GPU",
    advice="Check that its batches are no larger than the others', and pin their memory.",
    phases=("transfer",),
    explained_by=(FindingKind.SLOW_TRANSFER,),
)
_COMPUTING = _Work(
    words="in its model",
    advice="Give every rank batches of like size and length, and check that card's health.",
    phases=COMPUTE_PHASES,
    explained_by=(
        FindingKind.GPU_UNUSED,
        FindingKind.DEBUG_MODE,
        FindingKind.THROTTLED,
        FindingKind.SHARED_GPU,
        FindingKind.CPU_LIMIT,
    ),
)
_READING_BACK = _Work(
    words="reading results back",
    advice="Read results less often: what only one rank does, all must wait for.",
    phases=("sync",),
    explained_by=(FindingKind.SYNC_STALL,),
)
_OWN_CODE = _Work(
    words="in your own code",
    advice="Do that less often, or in the background: what one rank does, all must wait for.",
    phases=("other",),
    explained_by=(FindingKind.HOST_CODE, FindingKind.SLOW_STORAGE, FindingKind.SLOW_LOADING),
)
_EVALUATING = _Work(
    words="evaluating",
    advice="Split the evaluation over all ranks with a DistributedSampler, or run it less often.",
    phases=PHASES,  # of the evaluation stage, where the others are of the main stage
    explained_by=(),
)
_ALL_WORK = (_LOADING, _COPYING, _COMPUTING, _READING_BACK, _OWN_CODE, _EVALUATING)


def straggler(context: Context) -> Finding | None:
    """Report the rank that the others wait for, where it loses the time, and its own finding for that if it has one."""
    record = context.record
    lag = find_lag(record.ranks)
    if lag is None:
        return None
    work = max(_ALL_WORK, key=lambda work: _extra_s(lag, work))
    finding = Finding(
        FindingKind.STRAGGLER,
        title=(
            f"The other ranks wait {percent(lag.share)} of each step for rank {lag.slow.rank}, "
            f"which spends longer {work.words}"
        ),
        evidence=_describe_lag(record, lag, work),
        advice=work.advice,
        share=lag.share,
        location=_line_with_most_extra_time(lag.slow.record or record, record, work),
    )
    for cause in context.slowest_rank_findings:
        if cause.id in work.explained_by:
            return _add_cause(finding, cause, work)
    return finding


def _add_cause(finding: Finding, cause: Finding, work: _Work) -> Finding:
    """Extend the straggler's finding with a finding of its own record."""
    advice = cause.advice
    if work is _OWN_CODE and cause.id != FindingKind.HOST_CODE:  # it reads data in the loop, perhaps needlessly often
        advice += f" {work.advice}"
    return replace(
        finding,
        evidence=f"{finding.evidence} On that rank: {cause.title}. {cause.evidence}",
        advice=advice,
        location=cause.location or finding.location,
        command=cause.command,
    )


def _describe_lag(record: Record, lag: RankLag, work: _Work) -> str:
    evidence = (
        f"It works {duration(own_s(lag.slow))} a step where a typical rank works {duration(own_s(lag.typical))}, "
        f"and {duration(_extra_s(lag, work))} of the difference is spent {work.words}."
    )
    ranks = by_speed(record.ranks)
    has_several_hosts = len({rank.host for rank in ranks}) > 1
    if has_several_hosts:
        evidence += f" It runs on {lag.slow.host}."

    also_slow = [rank for rank in ranks if _is_also_slow(rank, lag)]
    if also_slow:
        names = name_ranks(rank.rank for rank in also_slow)
        if has_several_hosts and all(rank.host == lag.slow.host for rank in also_slow):
            names += ", all on that host"
        evidence += f" Also slow: {names}."
    return evidence


def _is_also_slow(rank: Rank, lag: RankLag) -> bool:
    typical_s = own_s(lag.typical)
    straggler_lag_s = own_s(lag.slow) - typical_s
    return rank is not lag.slow and own_s(rank) - typical_s > ALSO_SLOW_SHARE * straggler_lag_s


def _extra_s(lag: RankLag, work: _Work) -> float:
    """Return the seconds a step that the straggler spends on `work` beyond a typical rank."""
    return _seconds_a_step(lag.slow, work) - _seconds_a_step(lag.typical, work)


def _seconds_a_step(rank: Rank, work: _Work) -> float:
    if work is _EVALUATING:
        return rank.evaluation_s
    return sum(rank.phases.get(phase, 0.0) for phase in work.phases)


def _line_with_most_extra_time(slow: Record, typical: Record, work: _Work) -> Location | None:
    """Return the line at which the slow rank spends the most time on `work` beyond the typical rank."""
    typical_s = _seconds_by_line(typical, work)
    extra_s = {}
    for location, seconds in _seconds_by_line(slow, work).items():
        extra_s[location] = seconds - typical_s.get(location, 0.0)
    return max(extra_s, key=lambda location: extra_s[location], default=None)


def _seconds_by_line(record: Record, work: _Work) -> dict[Location, float]:
    stage = "evaluation" if work is _EVALUATING else main_stage(record)
    in_stage = [sample for sample in record.samples if sample.stage == stage and not sample.worker]
    lines = sum_by_line(sample for sample in in_stage if sample.phase in work.phases)
    return {line.location: line.seconds for line in lines if line.location}
