"""`recompiling`: `torch.compile` compiles again and again, or breaks the graph so often that it gains nothing."""

from __future__ import annotations

from nbgpudiag.diagnose import compile_gain, recompiles
from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted
from nbgpudiag.record.vocabulary import FindingKind


def recompiling(context: Context) -> Finding | None:
    """Report recompiles that are one cause among others, or else graph breaks."""
    if recompiles.are_dominant(context):
        return None
    return recompiles.finding(context) or _graph_breaks(context)


def _graph_breaks(context: Context) -> Finding | None:
    compiling = context.record.compiling
    if not compiling or not compile_gain.is_fragmented(context):
        return None
    evidence = f"The graph breaks at this line: {compiling.break_reason}."
    if (waits := compile_gain.breaks_per_step(context)) > 1:
        evidence += f" The line waits for the GPU {counted(waits, 'time')} a step."
    if compiling.breaks > 1:
        evidence += f" It breaks in {counted(compiling.breaks - 1, 'more place')} too."
    if compiling.graphs:
        size = counted(compiling.graph_operations / compiling.graphs, "operation")
        evidence += f" A compiled piece holds only {size} on average."
    if compiling.skipped_functions:
        evidence += f" Dynamo leaves {counted(compiling.skipped_functions, 'function')} uncompiled."
    return Finding(
        FindingKind.RECOMPILING,
        title="torch.compile breaks the model into pieces too small to gain anything",
        evidence=evidence,
        advice=(
            "Move printing and .item() out of the compiled code, and replace `if` on a tensor by torch.where. "
            "With fullgraph=True, torch.compile names each break in turn."
        ),
        share=compile_gain.launching_share(context) or None,
        location=compiling.break_at or context.record.model.called_at,
    )
