"""`communication`: the ranks of a distributed job spend their time exchanging data."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.rank_lag import MIN_STEPS, communication_s, find_lag
from nbgpudiag.diagnose.samples import top_line
from nbgpudiag.record.ranks import typical
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import duration, percent
from nbgpudiag.record.vocabulary import FindingKind

MIN_SHARE = 0.3  # of a step; from there, two GPUs do no more than 1.4 would


def communication(context: Context) -> Finding | None:
    """Report time in collectives that a straggler does not explain.

    If there is a straggler, the other ranks' time in collectives is mostly spent waiting for it. The straggler waits
    for nobody, so its own time in collectives is then taken as the cost of the exchange.
    """
    ranks = context.record.ranks
    lag = find_lag(ranks)
    rank = lag.slow if lag else typical(ranks)
    if rank:
        step_s = rank.step_s or 0.0
        waited_s = communication_s(rank)
    else:
        step_s = context.loop.step_s or 0.0
        waited_s = step_s * context.loop.share("communication")
    if not step_s:
        return None
    share = waited_s / step_s
    if share < MIN_SHARE:
        return None

    waits = f"waits {duration(waited_s)} of a {duration(step_s)} step for the others."
    step_counts = [one.steps for one in ranks if one.steps]
    if lag:
        evidence = f"Even the slowest rank {waits}"
    elif len(step_counts) > 1 and min(step_counts) < MIN_STEPS:
        evidence = f"A typical rank {waits} With so few steps it is unknown whether one is slow, or the exchange."
    elif len(step_counts) > 1:
        evidence = f"A typical rank {waits} None is always last: the exchange is slow, or they take turns being late."
    else:
        evidence = f"This rank {waits} Without their records it is unknown whether one is slow, or the exchange."
    return Finding(
        FindingKind.COMMUNICATION,
        title=f"The ranks spend {percent(share)} of the loop's time exchanging data and waiting for each other",
        evidence=evidence,
        advice=(
            "Give each rank more work for each exchange: a larger batch, or gradient accumulation under "
            "model.no_sync(). Use the NCCL backend on GPUs, and as few nodes as possible. "
            "A small model is often quicker on one GPU."
        ),
        share=share,
        location=top_line(context.samples_in("communication")),
    )
