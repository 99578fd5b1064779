"""Several ranks' records as one: a typical rank's record, with a summary of every rank beside it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from nbgpudiag.record.model import Rank, RankId, Record, Steps
from nbgpudiag.record.totals import Totals, main_stage, stage_totals, steady

MAX_RANKS = 16_384  # beyond any one job, so that a damaged world size cannot exhaust memory


def own_s(rank: Rank) -> float:
    """Seconds a step that the rank works by itself. Ranks move in step, so only this tells them apart."""
    return sum(rank.phases.values()) - rank.phases.get("communication", 0.0) + rank.evaluation_s


def by_speed(ranks: Iterable[Rank]) -> list[Rank]:
    """The ranks that took steps, quickest first."""
    return sorted((rank for rank in ranks if rank.steps), key=own_s)


def typical(ranks: Iterable[Rank]) -> Rank | None:
    """The median rank; of two, the quicker."""
    ordered = by_speed(ranks)
    return ordered[(len(ordered) - 1) // 2] if ordered else None


def throughput(record: Record) -> float | None:
    """Samples per second at steady state, over all ranks that reported."""
    if not record.ranks:
        return steady(record).throughput
    return sum(rank.throughput or 0.0 for rank in record.ranks) or None


def summarize(member: RankId, record: Record, *, ended: bool = True) -> Rank:
    """Once the job has `ended`, a record that says it is running is the last that a dead rank wrote."""
    loop, stage = steady(record), main_stage(record)
    outcome = "lost" if ended and record.outcome == "running" else record.outcome
    cards = tuple(card.index for card in record.cards if card.in_use)
    rank = Rank(member.rank, outcome, record.error, member.host, 0, gpu_utilization=record.gpu_utilization, cards=cards)
    if not loop.steps or stage == "warm-up":
        return rank
    return replace(
        rank,
        steps=loop.steps,
        step_s=loop.step_s,
        throughput=loop.throughput,
        phases={name: seconds / loop.steps for name, seconds in loop.phases.items()},
        evaluation_s=_own_total_s(stage_totals(record, "evaluation")) / loop.steps if stage == "training" else 0.0,
        noise_s=_standard_error([Totals.of([span]) for span in record.spans if span.stage == stage and span.sampled]),
    )


def merge(ranks: Sequence[Rank], world_size: int, record_of: Callable[[int], Record]) -> Record:
    """`record_of` is asked for two ranks at most, so the caller need not keep them all in memory."""
    middle = typical(ranks) or ranks[0]
    known = {rank.rank: rank for rank in ranks}
    if (slowest := (by_speed(ranks) or [middle])[-1]) is not middle:
        known[slowest.rank] = replace(slowest, record=replace(record_of(slowest.rank), steps=Steps(), ranks=()))
    count = min(MAX_RANKS, max(world_size, max(known) + 1))
    everyone = tuple(known.get(index) or Rank(index, "missing") for index in range(count))
    base = record_of(middle.rank)
    notes = [
        f"Of {count} ranks, the phases, steps and lines shown are those of rank {middle.rank}, a typical one; "
        "samples per second are all ranks' together.",
        *_losses(everyone),
    ]
    utilizations = [rank.gpu_utilization for rank in ranks if rank.gpu_utilization is not None]
    outcome, error = base.outcome, base.error
    if ended_badly := [rank for rank in everyone if rank.outcome in ("lost", "failed")]:
        first = min(ended_badly, key=lambda rank: (_is_echo(rank.error), rank.outcome == "lost", rank.steps or 0))
        outcome, error = "failed", f"Rank {first.rank}: {first.error or 'it ended without a last report'}"
    neighbours_cards = {index for rank in ranks if rank.host == middle.host for index in rank.cards}
    return replace(
        base,
        cards=tuple(replace(card, in_use=card.index in neighbours_cards) for card in base.cards),
        outcome=outcome,
        error=error,
        member=RankId(middle.rank, count, middle.host),
        ranks=everyone,
        gpu_utilization=sum(utilizations) / len(utilizations) if utilizations else None,
        notes=(*notes, *base.notes),
    )


def name_ranks(indices: Iterable[int], most: int = 8) -> str:
    """Such as "rank 3" or "ranks 0, 8–15", with "…" after the first few runs."""
    runs: list[list[int]] = []
    for index in (ordered := sorted(indices)):
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    named = ", ".join(str(first) if first == last else f"{first}–{last}" for first, last in runs[:most])
    return f"rank{'s' * (len(ordered) > 1)} {named}{', …' * (len(runs) > most)}"


def _losses(ranks: Sequence[Rank]) -> list[str]:
    sentences = {
        "lost": "No last report came from {}; the figures are the last ones sent. A rank that is killed, "
        "for instance when memory runs out, ends this way.",
        "missing": "Nothing was reported by {}.",
    }
    return [
        sentence.format(name_ranks(indices))
        for outcome, sentence in sentences.items()
        if (indices := [rank.rank for rank in ranks if rank.outcome == outcome])
    ]


def _is_echo(error: str | None) -> bool:
    """When one rank dies, the others fail in their next collective; that error is not the cause."""
    return any(word in (error or "").lower() for word in ("gloo", "nccl", "by peer", "got signal"))


def _own_total_s(totals: Totals) -> float:
    return totals.seconds - totals.phases["communication"]


def _standard_error(parts: Sequence[Totals]) -> float | None:
    """Of the mean own work a step, from its spread over stretches of the run."""
    steps = sum(part.steps for part in parts)
    if len(parts) < 2 or not steps:
        return None
    mean_s = sum(map(_own_total_s, parts)) / steps
    squares = sum((_own_total_s(part) - mean_s * part.steps) ** 2 for part in parts)
    return math.sqrt(squares * len(parts) / (len(parts) - 1)) / steps
