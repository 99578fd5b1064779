"""`python-loop`: a loop of the user's launches many tiny operations, where a few large ones would do."""

from __future__ import annotations

from nbgpudiag.diagnose import loop_work
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.loop_work import LoopCost
from nbgpudiag.diagnose.thresholds import NOTABLE_LINE_SHARE, VOLTA
from nbgpudiag.diagnose.wording import waits_for
from nbgpudiag.record.model import PythonLoop
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted, duration, number, percent
from nbgpudiag.record.vocabulary import FindingKind

MAX_FURTHER_LOOPS = 2  # named beside the costliest, so that the evidence stays short

_ON_SAMPLES = (
    "Replace the loop by operations on whole tensors: broadcasting, a matrix product, or indexing with a tensor. "
    "Raising the batch size will not help, since the loop grows with it."
)
_ON_PARAMETERS = (
    "Handle all parameters in one call: with an optimizer of torch.optim, "
    "torch.optim.swa_utils.get_ema_multi_avg_fn for an average, or the torch._foreach_ functions."
)
_ON_WHOLE_BATCHES = (
    "Replace the loop by operations on whole tensors, or by a built-in layer such as nn.GRU. If each iteration "
    "needs the one before, try {compiling}a larger batch, which changes the optimization."
)
_ON_ANYTHING = (
    "Replace the loop by operations on whole tensors, such as broadcasting or a matrix product, "
    "or by the torch._foreach_ functions if it goes through a list of tensors."
)


def python_loop(context: Context) -> Finding | None:
    """Report the loops of tiny operations, and point at the costliest."""
    costs = loop_work.costs(context)
    if not costs:
        return None
    first, *others = costs
    share = context.share(sum(cost.seconds for cost in costs))
    if context.record.on_gpu:
        title = waits_for(context, share, "a Python loop of tiny operations")
    else:
        title = f"A Python loop of tiny operations takes {percent(share)} of the loop's time"
    return Finding(
        FindingKind.PYTHON_LOOP,
        title=title,
        evidence=_describe(context, first) + _describe_others(context, others),
        advice=_advise(context, first.loop),
        share=share,
        location=first.loop.location,
    )


def _describe(context: Context, cost: LoopCost) -> str:
    loop = cost.loop
    steps = context.training.steps
    at_least = "" if loop.complete else "at least "
    evidence = (
        f"This line runs {at_least}{counted(loop.repeats, 'time')} a step, "
        f"and its loop makes {at_least}{number(loop.operations)} tensor operations. "
        f"They cost {duration(cost.seconds / steps)} of each {duration(context.training.step_s)} step"
    )
    if cost.backward_s:
        evidence += f", of which {duration(cost.backward_s / steps)} is in the backward pass"
    return f"{evidence}."


def _describe_others(context: Context, costs: list[LoopCost]) -> str:
    notable = [cost for cost in costs if context.share(cost.seconds) >= NOTABLE_LINE_SHARE]
    return "".join(
        f" The loop at {cost.loop.location} costs {duration(cost.seconds / context.training.steps)}."
        for cost in notable[:MAX_FURTHER_LOOPS]
    )


def _advise(context: Context, loop: PythonLoop) -> str:
    if loop.over_parameters:
        return _ON_PARAMETERS
    if loop.follows_batch is None:
        return _ON_ANYTHING
    if loop.follows_batch:
        return _ON_SAMPLES
    compiling = "" if context.card_is_older_than(VOLTA) else "torch.compile on the loop's body, or "
    return _ON_WHOLE_BATCHES.format(compiling=compiling)
