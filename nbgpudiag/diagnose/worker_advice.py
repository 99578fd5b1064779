"""Advice on DataLoader workers that fits the job's cores and memory."""

from __future__ import annotations

from typing import NamedTuple

from nbgpudiag.diagnose import limits
from nbgpudiag.diagnose.supply import Supply
from nbgpudiag.record.model import Loader, Record
from nbgpudiag.record.units import counted

MIN_CORES_FOR_WORKERS = 2  # on one core, a worker that computes only takes turns with the loop
TRACE_WORKERS = 4  # a common first try, for a trace, which does not tell the job's cores


class WorkerAdvice(NamedTuple):
    """What to do about workers, and the code that does it."""

    clause: str  # starts in lower case and has no full stop, to fit into a sentence
    command: str | None = None


def advise_on_workers(record: Record, source: Supply) -> WorkerAdvice:
    """Return how many workers to use, or else what the job lacks for more."""
    machine = record.machine
    loader = source.loader
    if loader is None:
        return WorkerAdvice("load through a DataLoader with workers, so that loading overlaps training")
    if record.from_trace:
        return _advise_from_trace(loader)

    count = limits.useful_workers(machine, loader, source.waiting or 0.0)
    can_overlap = (machine.cores or 1) >= MIN_CORES_FOR_WORKERS or source.mostly_waits
    if count > loader.num_workers and can_overlap:
        clause = f"load with {counted(count, 'worker')}"
        if loader.iterable:
            clause += " (first make the stream split its items between workers)"
        return WorkerAdvice(clause, f"DataLoader(..., num_workers={count})")

    is_memory_full = limits.workers_that_fit(machine, loader) <= loader.num_workers
    if is_memory_full and loader.num_workers < limits.MAX_WORKERS:
        return WorkerAdvice("ask for more memory or a larger /dev/shm, as no further worker fits")
    cores = limits.cores_in_words(machine)
    return WorkerAdvice(f"{limits.advise_more_cores(machine)}, as more workers cannot help on {cores}")


def _advise_from_trace(loader: Loader) -> WorkerAdvice:
    """A trace tells whether there are workers, but neither how many nor how many cores."""
    if loader.num_workers:
        return WorkerAdvice("load with more workers, up to one for each of the job's cores")
    return WorkerAdvice(
        "load with workers, up to one for each of the job's cores",
        f"DataLoader(..., num_workers={TRACE_WORKERS})",
    )
