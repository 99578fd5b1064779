"""Why more GPUs do not help: one rank holds the others up, or exchanging gradients takes the time."""

from __future__ import annotations

import math
from collections.abc import Callable

from nbgpudiag.diagnose.context import Context, by_line, top_line
from nbgpudiag.record.model import COMPUTE_PHASES, PHASES, Location, Rank, Record
from nbgpudiag.record.ranks import by_speed, name_ranks, own_s, typical
from nbgpudiag.record.results import Finding
from nbgpudiag.record.totals import main_stage
from nbgpudiag.record.units import duration, percent
from nbgpudiag.record.vocabulary import FindingKind

LEAST_SHARE = 0.15  # of a step; like cards differ by up to a tenth, from their power limits and cooling
LEAST_RATIO = 1.25  # of the typical rank's own work
NOISE_FACTOR = 3.0  # standard errors: chance gives one rank that much about once in 700
ONE_OFF = 2  # n like pauses come to √n standard errors: two may be hiccups, and more are a habit, such as checkpoints
LEAST_STEPS, LEAST_LOST_S = 5, 0.1  # less than this is one turn of a busy machine's scheduler
COMMUNICATION_SHARE = 0.3  # at this, two cards do little more than 1.4 would

_DOING = {
    "data": ("loading data", "Check its share of the data, and its node's disk and cores."),
    "transfer": ("copying to its GPU", "Check that its batches are no larger than the others', and pin their memory."),
    "computing": ("in its model", "Give every rank batches of like size and length, and check that card's health."),
    "sync": ("reading results back", "Read results less often: what only one rank does, all must wait for."),
    "other": ("in your own code", "Do that less often, or in the background: what one rank does, all must wait for."),
    "evaluation": (
        "evaluating",
        "Split the evaluation over all ranks with a DistributedSampler, or run it less often.",
    ),
}
_FINDINGS = {
    "data": ("slow-storage", "slow-loading", "loader-overhead", "worker-restarts", "cpu-limit"),
    "transfer": ("slow-transfer",),
    "computing": ("gpu-unused", "debug-mode", "throttled", "shared-gpu", "cpu-limit"),
    "sync": ("sync-stall",),
    "other": ("host-code", "slow-storage", "slow-loading"),
    "evaluation": (),
}


def straggler(case: Context, diagnose: Callable[[Record], list[Finding]]) -> Finding | None:
    """`diagnose` gives the slow rank's own cause. A rank that is slower but holds nobody up is no straggler."""
    record = case.record
    ordered, usual = by_speed(record.ranks), typical(record.ranks)
    if not usual or (slow := ordered[-1]) is usual or not (share := _holds_up(slow, usual)):
        return None
    extra_s = {kind: _time_in(slow, kind) - _time_in(usual, kind) for kind in _DOING}
    kind = max(extra_s, key=extra_s.__getitem__)
    doing, advice = _DOING[kind]
    cause = next((f for f in diagnose(slow.record) if f.id in _FINDINGS[kind]), None) if slow.record else None
    title = f"The other ranks wait {percent(share)} of the time for rank {slow.rank}"
    evidence = (
        f"It works {duration(own_s(slow))} a step where a typical rank works {duration(own_s(usual))}, "
        f"and {duration(extra_s[kind])} of the difference is spent {doing}."
    )
    if len({rank.host for rank in ordered}) > 1:
        evidence += f" It runs on {slow.host}."
    if peers := [rank for rank in ordered[:-1] if own_s(rank) - own_s(usual) > (own_s(slow) - own_s(usual)) / 2]:
        hosts = (
            ", all on that host" if len({r.host for r in [*peers, slow]}) == 1 < len({r.host for r in ordered}) else ""
        )
        evidence += f" Also slow: {name_ranks(rank.rank for rank in peers)}{hosts}."
    if cause:
        evidence += f" On that rank: {cause.title}. {cause.evidence}"
        advice = f"{cause.advice} {advice}" if kind == "other" and cause.id != "host-code" else cause.advice
    location = (cause.location if cause else None) or _extra_line(slow.record or record, record, kind)
    title += f", which spends longer {doing}"
    return Finding(FindingKind.STRAGGLER, title, evidence, advice, share, location, cause.command if cause else None)


def communication(case: Context) -> Finding | None:
    """Waiting that is no straggler's doing. Beside one, that is only what the straggler itself waits."""
    loop, ordered, usual = case.loop, by_speed(case.record.ranks), typical(case.record.ranks)
    witness = ordered[-1] if usual and _holds_up(ordered[-1], usual) else usual
    step_s = (witness.step_s if witness else loop.step_s) or 0.0
    waited_s = _time_in(witness, "communication") if witness else step_s * loop.share("communication")
    if not step_s or (share := waited_s / step_s) < COMMUNICATION_SHARE:
        return None
    evidence = f"waits {duration(waited_s)} of a {duration(step_s)} step for the others."
    if len(ordered) < 2:
        evidence = f"This rank {evidence} Without their records it is unknown whether one is slow, or the exchange."
    elif witness is usual:
        evidence = (
            f"A typical rank {evidence} None is always last: the exchange is slow, or they take turns being late."
        )
    else:
        evidence = f"Even the slowest rank {evidence}"
    return Finding(
        FindingKind.COMMUNICATION,
        f"The ranks spend {percent(share)} of the time exchanging data and waiting for each other",
        evidence,
        "Give each rank more work for each exchange: a larger batch, or gradient accumulation under model.no_sync(). "
        "Use the NCCL backend on GPUs, and as few nodes as possible. A small model is often quicker on one GPU.",
        share,
        top_line(sample for sample in case.samples if sample.phase == "communication"),
    )


def _holds_up(slow: Rank, usual: Rank) -> float | None:
    """The share of the typical rank's time that it waits for the slow one, if that is large and beyond chance."""
    if min(slow.steps or 0, usual.steps or 0) < LEAST_STEPS or not usual.step_s:
        return None
    ahead_s = own_s(slow) - own_s(usual)
    waited_s = usual.phases.get("communication", 0.0) - slow.phases.get("communication", 0.0)
    share = min(ahead_s, waited_s) / (usual.step_s + usual.evaluation_s)
    chance_s = max(NOISE_FACTOR * math.sqrt(2) * (usual.noise_s or 0.0), math.sqrt(ONE_OFF) * (slow.noise_s or 0.0))
    beyond_chance = ahead_s > chance_s and ahead_s * (slow.steps or 0) >= LEAST_LOST_S
    return share if share >= LEAST_SHARE and own_s(slow) >= LEAST_RATIO * own_s(usual) and beyond_chance else None


def _time_in(rank: Rank, kind: str) -> float:
    if kind == "evaluation":
        return rank.evaluation_s
    return sum(rank.phases.get(phase, 0.0) for phase in _phases(kind))


def _extra_line(slow: Record, usual: Record, kind: str) -> Location | None:
    """The line at which the slow rank spends the most time beyond the typical rank's."""

    def lines(record: Record) -> dict[Location | None, float]:
        stage, phases = ("evaluation", PHASES) if kind == "evaluation" else (main_stage(record), _phases(kind))
        return dict(by_line(s for s in record.samples if s.stage == stage and s.phase in phases and not s.worker))

    baseline = lines(usual)
    extra_s = {at: seconds - baseline.get(at, 0.0) for at, seconds in lines(slow).items() if at}
    return max(extra_s, key=extra_s.__getitem__, default=None)


def _phases(kind: str) -> tuple[str, ...]:
    return COMPUTE_PHASES if kind == "computing" else (kind,)
