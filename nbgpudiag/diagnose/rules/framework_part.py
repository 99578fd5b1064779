"""`host-code` inside a framework: its callbacks, logging, metrics or checkpoints hold the loop up."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.framework_advice import advise_on_part
from nbgpudiag.diagnose.framework_time import notable_parts
from nbgpudiag.diagnose.samples import top_line
from nbgpudiag.diagnose.wording import waits_for
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import duration
from nbgpudiag.record.vocabulary import FindingKind

MAX_FURTHER_PARTS = 2  # named beside the longest, so that the evidence stays one sentence


def framework_part(context: Context) -> Finding | None:
    """Report the parts of a framework's loop that leave the GPU idle, with the setting that cuts the longest."""
    times = notable_parts(context)
    if not times:
        return None
    longest, *others = times
    part = longest.part
    evidence = (
        f"{part.framework} spends {duration(context.per_step(longest.seconds))} of each "
        f"{duration(context.judged.step_s)} step on {part}, on average"
    )
    for other in others[:MAX_FURTHER_PARTS]:
        evidence += f"; {duration(context.per_step(other.seconds))} on {other.part}"
    evidence += "."
    if part.argument:
        evidence += f" `{part.argument}` is {part.every}."

    share = context.share(sum(time.seconds for time in times))
    cause = f"{part}, and other work of {part.framework}" if others else f"{part} in {part.framework}"
    advice, command = advise_on_part(part, context.share(longest.seconds))
    return Finding(
        FindingKind.HOST_CODE,
        title=waits_for(context, share, cause),
        evidence=evidence,
        advice=advice,
        share=share,
        location=top_line(longest.samples),
        command=command,
    )
