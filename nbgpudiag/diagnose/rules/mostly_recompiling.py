"""`recompiling` as the first finding: recompiles take most of the time, and may leave no steady step to judge."""

from __future__ import annotations

from nbgpudiag.diagnose import recompiles
from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.results import Finding


def mostly_recompiling(context: Context) -> Finding | None:
    """Report recompiles that take at least half of the loop's time, warm-up included."""
    return recompiles.finding(context) if recompiles.are_dominant(context) else None
