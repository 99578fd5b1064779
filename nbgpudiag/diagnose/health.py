"""The evidence that a loop needs to be called healthy: that most of its time is computation."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.model import COMPUTE_PHASES

# A GPU that is busy 80 % of the time leaves a gain of 1.25 times, which a person notices. The five points below that
# allow for the error of the measurement.
MIN_BUSY_SHARE = 0.75
# With no GPU, the phases do not show tensor work outside the model, such as metrics, so less is asked for.
MIN_CPU_COMPUTE_SHARE = 0.6


def computing_share(context: Context) -> float:
    """Return the share of the loop in which the GPU works, or with no GPU, the share of the model's computation."""
    if context.record.on_gpu:
        return context.busy
    return context.loop.share(*COMPUTE_PHASES)


def is_mostly_computing(context: Context) -> bool:
    """Return whether computation is plainly the loop's limit."""
    least = MIN_BUSY_SHARE if context.record.on_gpu else MIN_CPU_COMPUTE_SHARE
    return computing_share(context) >= least
