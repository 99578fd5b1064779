"""`shared-gpu`: another process computes on the same GPU."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.model import COMPUTE_PHASES
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import percent
from nbgpudiag.record.vocabulary import FindingKind

MIN_OTHER_LOAD = 0.15  # a desktop or an idle notebook stays below


def shared_gpu(context: Context) -> Finding | None:
    """Report other processes' load on the model's GPU."""
    gpu = context.card
    if gpu is None or gpu.other_load is None or gpu.other_load < MIN_OTHER_LOAD:
        return None
    others = "another process"
    if (gpu.other_processes or 0) > 1:  # the load may be that of one that has just ended
        others = f"{gpu.other_processes} other processes"
    return Finding(
        FindingKind.SHARED_GPU,
        title=f"Another process keeps this GPU {percent(gpu.other_load)} busy",
        evidence=f"{gpu.name} is also used by {others}, and your work has to take turns with that.",
        advice=(
            "Run nvidia-smi to see who it is. If it is another notebook of yours, shut its kernel down; "
            "otherwise use a free card."
        ),
        share=gpu.other_load * context.loop.share(*COMPUTE_PHASES),
        command="nvidia-smi",
    )
