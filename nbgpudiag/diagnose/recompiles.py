"""The finding on code that `torch.compile` compiles again and again, which two rules of different tiers give."""

from __future__ import annotations

from typing import NamedTuple

from nbgpudiag.diagnose import compile_gain
from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.model import Compiling, RecompileCause
from nbgpudiag.record.results import Finding
from nbgpudiag.record.totals import stage_totals
from nbgpudiag.record.units import counted, duration, percent
from nbgpudiag.record.vocabulary import FindingKind

# A healthy model is compiled again for a dimension that turns out to vary, and perhaps for a last batch of one.
MIN_RECOMPILES = 3
MIN_SHARE = 0.1  # of the loop with its warm-up; below it, the recompiles have paid for themselves or soon will
DOMINANT_SHARE = 0.5  # no other cause can then cost as much


class _Explanation(NamedTuple):
    cause: str  # completes "That is because ..."
    advice: str


_EXPLANATIONS: dict[RecompileCause | None, _Explanation] = {
    "shape": _Explanation(
        cause="the shape of a tensor changes",
        advice="Pad the batches to one length or to a few, or call torch.compile with dynamic=True.",
    ),
    "value": _Explanation(
        cause="a Python value that the code reads changes",
        advice="Keep that value in a tensor and change it in place, or use it only outside the compiled code.",
    ),
    "object": _Explanation(
        cause="it meets a new function, module or backend",
        advice="Create these objects and call torch.compile once, before the loop.",
    ),
    None: _Explanation(
        cause="",
        advice=(
            "Call torch.compile once, before the loop, and do not reset it there. "
            "torch._logging.set_logs(recompiles=True) shows why it compiles again."
        ),
    ),
}


def finding(context: Context) -> Finding | None:
    """Return the finding if recompiles are many and costly, or have reached Dynamo's limit."""
    compiling = context.record.compiling
    if not compiling:
        return None
    share = _recompile_share(context)
    evidence = _describe_recompiles(compiling)
    if compiling.limit_reached:
        title = "torch.compile compiled again and again, and then gave up"
    elif compiling.recompiles >= MIN_RECOMPILES and share >= MIN_SHARE:
        title = f"torch.compile compiles again and again, which takes {percent(share)} of the loop's time"
        evidence += " The share leaves out the first compile."
    else:
        return None
    lost_share = share + (1 - share) * compile_gain.launching_share(context)
    return Finding(
        FindingKind.RECOMPILING,
        title=title,
        evidence=evidence,
        advice=_EXPLANATIONS[compiling.cause].advice,
        share=lost_share or None,
        location=compiling.called_at or context.record.model.called_at,
    )


def _describe_recompiles(compiling: Compiling) -> str:
    sentences = []
    if compiling.recompiles:
        again = counted(compiling.recompiles, "more time")
        sentences.append(f"It compiled the same code {again}, which took {duration(compiling.recompile_s)}.")
    if compiling.cause:
        sentences.append(f"That is because {_EXPLANATIONS[compiling.cause].cause} ({compiling.reason}).")
    if compiling.limit_reached:
        sentences.append("It has reached its limit of recompiles, so each new case now runs uncompiled.")
    return " ".join(sentences)


def are_dominant(context: Context) -> bool:
    """Return whether recompiles cost more than any other cause can."""
    compiling = context.record.compiling
    return bool(compiling and compiling.recompiles >= MIN_RECOMPILES and _recompile_share(context) >= DOMINANT_SHARE)


def _recompile_share(context: Context) -> float:
    """The share of the loop with its warm-up, but without the first compiles, which any fix would keep."""
    compiling = context.record.compiling
    if not compiling or not compiling.recompile_s:
        return 0.0
    warm_up_s = stage_totals(context.record, "warm-up").seconds
    not_compiling_s = context.loop.seconds + max(0.0, warm_up_s - compiling.seconds)
    return compiling.recompile_s / (compiling.recompile_s + not_compiling_s)
