"""Whether a model that was given to `torch.compile` still runs much as plain Python does."""

from __future__ import annotations

from nbgpudiag.diagnose import host_work
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.health import is_mostly_computing

MIN_BREAKS = 3  # one or two, such as a logged value, leave most of a model in one piece
# Entering a compiled graph costs about as much as launching this many operations, so a smaller graph gains nothing.
MAX_USELESS_GRAPH_OPERATIONS = 8


def is_fragmented(context: Context) -> bool:
    """Return whether graph breaks leave only tiny graphs, in a loop that is not limited by its GPU anyway."""
    compiling = context.record.compiling
    if not compiling or not context.loop.steps or (context.record.on_gpu and is_mostly_computing(context)):
        return False
    # A break within a loop counts once, but makes Dynamo skip the whole function.
    skips_function = compiling.breaks > 0 and compiling.skipped_functions > 0
    breaks_often = skips_function or max(compiling.breaks, breaks_per_step(context)) >= MIN_BREAKS
    return breaks_often and compiling.graph_operations <= MAX_USELESS_GRAPH_OPERATIONS * compiling.graphs


def breaks_per_step(context: Context) -> int:
    """Return how often a step is known to pass the first graph break, from the waits for the GPU on its line.

    Dynamo logs a break once, however many layers share that code.
    """
    compiling = context.record.compiling
    if not compiling or not compiling.break_at:
        return 0
    calls = sum(call.count for call in context.calls("sync") if call.location == compiling.break_at)
    return round(calls / max(1, context.judged.steps))


def saves_no_launches(context: Context) -> bool:
    """Return whether compiling fails to cut the launches, so that `recompiling` explains an idle GPU."""
    compiling = context.record.compiling
    return bool(compiling and compiling.limit_reached) or is_fragmented(context)


def launching_share(context: Context) -> float:
    """Return the share of the steady loop in which the GPU waits for launches that compiling was meant to save."""
    if not context.record.on_gpu or not saves_no_launches(context):
        return 0.0
    return context.share(context.compute_idle_s - host_work.idle_in_forward_s(context))
