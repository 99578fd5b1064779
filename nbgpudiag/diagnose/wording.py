"""Phrases that several findings share."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.units import percent

STOP_FREEING_MEMORY = "Remove this call: PyTorch reuses freed memory by itself."


def waits_for(context: Context, share: float, cause: str) -> str:
    """Return a title such as "The GPU waits 40 % of the loop's time for files on disk"."""
    if context.record.on_gpu:
        return f"The GPU waits {percent(share)} of the loop's time for {cause}"
    return f"The loop waits {percent(share)} of its time for {cause}"


def displayed_busy_share(context: Context) -> float:
    """Return the GPU's busy share of the loop, within what the report's figure for the whole run allows.

    The two are measured in different ways, and a reader sees them side by side.
    """
    record = context.record
    loop_s = context.loop.seconds
    if record.gpu_utilization is None or not loop_s:
        return context.busy
    busy_s = record.gpu_utilization * record.wall_s
    besides_loop_s = max(0.0, record.wall_s - loop_s)
    return min(max(context.busy, (busy_s - besides_loop_s) / loop_s), busy_s / loop_s)
