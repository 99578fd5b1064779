"""`host-code` in a trace without stacks, which shows the time between the phases but not its lines."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.wording import waits_for
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import duration
from nbgpudiag.record.vocabulary import FindingKind


def host_code_in_trace(context: Context) -> Finding | None:
    """Report the GPU's idle time in the `other` phase, where a trace has no lines to blame."""
    has_lines = any(sample.location for sample in context.samples)
    if not context.record.from_trace or has_lines:
        return None
    idle_s = context.idle_s("other")
    share = context.share(idle_s)
    return Finding(
        FindingKind.HOST_CODE,
        title=waits_for(context, share, "code between the training steps"),
        evidence=f"{duration(context.per_step(idle_s))} of each step is outside the loader, model and optimizer.",
        advice="To see the line, trace again with with_stack=True, or run the cell under %%gpudiag.",
        share=share,
    )
