"""How much longer measuring made a run, as estimated from the time of our own code."""

from __future__ import annotations

from nbgpudiag.record.model import Record

# Both are fitted to the workloads of `make overhead`.
CACHE_FACTOR = 1.25  # our code also leaves the CPU's caches cold for the user's
HIDDEN_SHARE = 0.9  # of our time while the GPU has work queued, which then goes on without the host


def estimate_delay_s(record: Record) -> float | None:
    """Return the seconds by which measuring lengthened the run, or None if that is unknown."""
    if record.overhead_s is None or not record.wall_s:
        return None
    queued_s = sum(sum(span.busy.values()) for span in record.spans)
    queued_share = min(1.0, queued_s / record.wall_s)
    return CACHE_FACTOR * record.overhead_s * (1 - HIDDEN_SHARE * queued_share)
