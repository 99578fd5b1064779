"""What the loop would gain from computing less. That is nothing while it waits for something else."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.health import is_mostly_computing

# Of the loop's time. With this much spent waiting for loading or for Python, those set the pace as soon as the
# computation gets any shorter. Smaller waits are the ends of epochs, and the ordinary cost of a Python loop.
WAITING_SHARE = 0.15


def gained_share(context: Context, step_s: float) -> float:
    """Return the share of the loop's time that goes away with `step_s` seconds of each training step's computation."""
    record = context.record
    if len({model.parameters for model in record.models}) > 1:  # the first model of a sweep cannot speak for the rest
        return 0.0
    seconds = step_s * context.training.steps
    data_share = context.share(context.idle_s("data"))
    has_workers = any(loader.num_workers for loader in record.loaders if loader.training)
    if has_workers and data_share >= WAITING_SHARE:
        return 0.0
    waiting_share = data_share + context.share(context.idle_s("other"))
    if not record.on_gpu or (is_mostly_computing(context) and waiting_share < WAITING_SHARE):
        return context.share(seconds)
    # The GPU's work hides behind the host's, except where the host stops to wait for it.
    blocked_s = context.blocked_s + sum(call.blocked_s for call in context.calls("transfer"))
    return context.share(min(seconds, blocked_s))
