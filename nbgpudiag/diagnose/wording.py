"""Phrases that several findings share."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.units import percent

STOP_FREEING_MEMORY = "Remove this call: PyTorch reuses freed memory by itself."


def waits_for(context: Context, share: float, cause: str) -> str:
    """Return a title such as "The GPU waits 40 % of the time for files on disk"."""
    subject = "The GPU" if context.record.on_gpu else "The loop"
    return f"{subject} waits {percent(share)} of the time for {cause}"
