"""Merging the records of a distributed job: a typical rank's record, with a summary of every rank beside it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from nbgpudiag.record.model import Gpu, Rank, RankId, Record, Steps
from nbgpudiag.record.totals import Totals, main_stage, stage_totals, steady

MAX_RANKS = 16_384  # beyond any one job, so that a damaged world size cannot exhaust memory

_NOTE_BY_OUTCOME = {
    "lost": (
        "No last report came from {}; the figures are the last ones sent. "
        "A rank that is killed, for instance when memory runs out, ends this way."
    ),
    "missing": "Nothing was reported by {}.",
}
# When one rank dies, the others fail in their next collective, with one of these in the message.
_SECONDARY_ERROR_WORDS = ("gloo", "nccl", "by peer", "got signal")


def own_s(rank: Rank) -> float:
    """Return the seconds a step that a rank works, as opposed to waiting for other ranks.

    All ranks take equally long for a step, so only this figure tells a slow rank from a quick one.
    """
    all_phases_s = sum(rank.phases.values())
    waiting_s = rank.phases.get("communication", 0.0)
    return all_phases_s - waiting_s + rank.evaluation_s


def by_speed(ranks: Iterable[Rank]) -> list[Rank]:
    """Return the ranks that took steps, quickest first."""
    return sorted((rank for rank in ranks if rank.steps), key=own_s)


def typical(ranks: Iterable[Rank]) -> Rank | None:
    """Return the median rank by speed (the quicker of the middle two), or None if no rank took a step."""
    ordered = by_speed(ranks)
    if not ordered:
        return None
    return ordered[(len(ordered) - 1) // 2]


def slowest(ranks: Iterable[Rank]) -> Rank | None:
    """Return the rank with the most work of its own, or None if no rank took a step."""
    ordered = by_speed(ranks)
    if not ordered:
        return None
    return ordered[-1]


def throughput(record: Record) -> float | None:
    """Return the samples per second at steady state, summed over all ranks that reported."""
    if not record.ranks:
        return steady(record).throughput
    total = sum(rank.throughput or 0.0 for rank in record.ranks)
    return total or None


def summarize(member: RankId, record: Record, *, ended: bool = True) -> Rank:
    """Reduce one rank's record to its figures at steady state.

    Once the job has `ended`, a record that says it is running is the last that a dead rank wrote: that rank is "lost".
    """
    is_lost = ended and record.outcome == "running"
    rank = Rank(
        rank=member.rank,
        outcome="lost" if is_lost else record.outcome,
        error=record.error,
        host=member.host,
        steps=0,
        gpu_utilization=record.gpu_utilization,
        cards=tuple(gpu.index for gpu in record.cards if gpu.in_use),
    )
    loop = steady(record)
    stage = main_stage(record)
    if not loop.steps or stage == "warm-up":
        return rank

    evaluation_s = 0.0
    if stage == "training":
        evaluation_s = _own_total_s(stage_totals(record, "evaluation"))
    timed_spans = [span for span in record.spans if span.stage == stage and span.sampled]
    return replace(
        rank,
        steps=loop.steps,
        step_s=loop.step_s,
        throughput=loop.throughput,
        phases={name: seconds / loop.steps for name, seconds in loop.phases.items()},
        evaluation_s=evaluation_s / loop.steps,
        noise_s=_standard_error_s([Totals.of([span]) for span in timed_spans]),
    )


def merge(ranks: Sequence[Rank], world_size: int, record_of: Callable[[int], Record]) -> Record:
    """Return a typical rank's record, with all of `ranks` attached and the outcome of the job as a whole.

    `record_of` is asked for two ranks at most, so the caller need not keep every record in memory.
    """
    typical_rank = typical(ranks) or ranks[0]
    reported = {rank.rank: rank for rank in ranks}
    slowest_rank = slowest(ranks)
    if slowest_rank is not None and slowest_rank is not typical_rank:
        slowest_record = replace(record_of(slowest_rank.rank), steps=Steps(), ranks=())
        reported[slowest_rank.rank] = replace(slowest_rank, record=slowest_record)
    all_ranks = _fill_in_missing(reported, world_size)

    record = record_of(typical_rank.rank)
    record = replace(
        record,
        cards=_mark_gpus_in_use(record.cards, ranks, typical_rank.host),
        member=RankId(typical_rank.rank, len(all_ranks), typical_rank.host),
        ranks=all_ranks,
        gpu_utilization=_mean_utilization(ranks),
        notes=(*_write_notes(all_ranks, typical_rank), *record.notes),
    )
    failed_rank = _first_to_fail(all_ranks)
    if failed_rank is None:
        return record
    cause = failed_rank.error or "it ended without a last report"
    return replace(record, outcome="failed", error=f"Rank {failed_rank.rank}: {cause}")


def name_ranks(indices: Iterable[int], most: int = 8) -> str:
    """Return a phrase such as "rank 3" or "ranks 0, 8–15", with "…" after the first `most` ranges."""
    ordered = sorted(indices)
    ranges = _consecutive_ranges(ordered)
    names = [_name_range(one) for one in ranges[:most]]
    if len(ranges) > most:
        names.append("…")
    noun = "ranks" if len(ordered) > 1 else "rank"
    return f"{noun} {', '.join(names)}"


def _consecutive_ranges(ordered: Sequence[int]) -> list[range]:
    ranges: list[range] = []
    for index in ordered:
        start = index
        if ranges and ranges[-1].stop == index:
            start = ranges.pop().start
        ranges.append(range(start, index + 1))
    return ranges


def _name_range(indices: range) -> str:
    if len(indices) == 1:
        return str(indices.start)
    return f"{indices.start}–{indices[-1]}"


def _fill_in_missing(reported: dict[int, Rank], world_size: int) -> tuple[Rank, ...]:
    """Return every rank of the job in order, with a "missing" one for each that did not report."""
    count = max(world_size, max(reported) + 1)
    count = min(count, MAX_RANKS)
    return tuple(reported.get(index) or Rank(index, "missing") for index in range(count))


def _mark_gpus_in_use(gpus: Iterable[Gpu], ranks: Iterable[Rank], host: str | None) -> tuple[Gpu, ...]:
    """Mark each of a host's GPUs as in use if any rank on that host uses it."""
    used: set[int] = set()
    for rank in ranks:
        if rank.host == host:
            used.update(rank.cards)
    return tuple(replace(gpu, in_use=gpu.index in used) for gpu in gpus)


def _mean_utilization(ranks: Iterable[Rank]) -> float | None:
    known = [rank.gpu_utilization for rank in ranks if rank.gpu_utilization is not None]
    if not known:
        return None
    return sum(known) / len(known)


def _write_notes(all_ranks: Sequence[Rank], typical_rank: Rank) -> list[str]:
    """Return the notes that say whose figures are shown, and which ranks are lost or missing."""
    notes = [
        f"Of {len(all_ranks)} ranks, the phases, steps and lines shown are those of rank {typical_rank.rank}, "
        "a typical one; samples per second are all ranks' together."
    ]
    for outcome, template in _NOTE_BY_OUTCOME.items():
        indices = [rank.rank for rank in all_ranks if rank.outcome == outcome]
        if indices:
            notes.append(template.format(name_ranks(indices)))
    return notes


def _first_to_fail(ranks: Iterable[Rank]) -> Rank | None:
    """Return the rank that most likely ended the job, or None if no rank failed or was lost."""

    def blame_order(rank: Rank) -> tuple[bool, bool, int]:
        """Sort a rank's own error before a lost rank, that before an error caused by another rank, then by steps."""
        return _is_secondary_error(rank.error), rank.outcome == "lost", rank.steps or 0

    ended_badly = [rank for rank in ranks if rank.outcome in ("lost", "failed")]
    return min(ended_badly, key=blame_order, default=None)


def _is_secondary_error(error: str | None) -> bool:
    """Return whether an error is only the result of another rank's death."""
    message = (error or "").lower()
    return any(word in message for word in _SECONDARY_ERROR_WORDS)


def _own_total_s(totals: Totals) -> float:
    return totals.seconds - totals.phases["communication"]


def _standard_error_s(parts: Sequence[Totals]) -> float | None:
    """Return the standard error of a rank's mean own work a step, from its spread over parts of the run."""
    count = len(parts)
    steps = sum(part.steps for part in parts)
    if count < 2 or not steps:
        return None
    mean_s = sum(map(_own_total_s, parts)) / steps
    residuals_s = [_own_total_s(part) - mean_s * part.steps for part in parts]
    sum_of_squares = sum(residual**2 for residual in residuals_s)
    return math.sqrt(sum_of_squares * count / (count - 1)) / steps
