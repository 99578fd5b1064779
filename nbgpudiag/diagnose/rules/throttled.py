"""`throttled`: heat or a power limit lowers the GPU's clock."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import number, percent
from nbgpudiag.record.vocabulary import FindingKind

MIN_THROTTLED_SHARE = 0.5  # of the readings; brief throttling is normal under load


def throttled(context: Context) -> Finding | None:
    """Report a GPU that said it was slowing itself down for most of the loop."""
    throttled_share = context.mean_reading("throttled")
    if throttled_share is None or throttled_share < MIN_THROTTLED_SHARE:
        return None
    clock_mhz = context.mean_reading("clock_mhz")
    max_clock_mhz = context.card.max_clock_mhz if context.card else None
    if not clock_mhz or not max_clock_mhz:
        return None

    speed = clock_mhz / max_clock_mhz
    conditions = f"{number(clock_mhz)} of {number(max_clock_mhz)} MHz"
    temperature_c = context.mean_reading("temperature_c")
    if temperature_c:
        conditions += f" and {number(temperature_c)} °C"
    return Finding(
        FindingKind.THROTTLED,
        title=f"Heat or a power limit slows the GPU to {percent(speed)} of its top speed",
        evidence=(
            f"It ran at {conditions}, and reported slowing itself down in {percent(throttled_share)} of the readings."
        ),
        advice="Your code is not the cause. Move to another node, and tell the administrators.",
        share=context.busy * max(0.0, 1 - speed),
        command="nvidia-smi -q -d PERFORMANCE,TEMPERATURE,POWER",
    )
