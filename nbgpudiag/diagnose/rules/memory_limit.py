"""`memory-limit`: the job stands close to its limit on host memory."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.memory_forecast import Holder, is_nearly_full, soonest_forecast
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import size
from nbgpudiag.record.vocabulary import FindingKind

NAMED_SHARE = 0.2  # of the limit. Freeing a smaller holder would not be the first thing to try


def memory_limit(context: Context) -> Finding | None:
    """Report the room that is left now or, once the run has ended, the least that it had."""
    record = context.record
    memory = record.host_memory
    if memory is None or not memory.readings:
        return None
    is_running = record.outcome == "running"
    room = memory.room if is_running else memory.least_room
    if not is_nearly_full(room):
        return None
    forecast = soonest_forecast(context)
    if forecast and forecast.holder is not Holder.GPU:  # `memory-growth` says the same, with the cause
        return None

    reading = memory.readings[-1] if is_running else max(memory.readings, key=lambda one: one.job_bytes)
    verb = "is" if is_running else "was"
    holders = [f"{size(reading.own_bytes + reading.shared_bytes)} {verb} held by this process"]
    remedies = ["delete large variables"]
    if reading.worker_bytes >= NAMED_SHARE * room.limit_bytes:
        holders.append(f"{size(reading.worker_bytes)} by its workers")
        remedies.insert(0, "use fewer workers")
    others_bytes = room.limit_bytes - room.free_bytes - reading.job_bytes
    if others_bytes >= NAMED_SHARE * room.limit_bytes:
        holders.append(f"{size(others_bytes)} by other processes or by files in memory")
        remedies.insert(0, "shut down other kernels")
    return Finding(
        FindingKind.MEMORY_LIMIT,
        title=f"Host memory {verb} nearly full: {size(room.free_bytes)} {verb} left of {room}",
        evidence=f"{', and '.join(holders)}. At the limit, the process can be killed with no error message.",
        advice=f"Save your work. Then {', '.join(remedies)}, or ask for more memory.",
    )
