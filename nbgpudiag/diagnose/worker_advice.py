"""Advice on DataLoader workers that fits the job's cores and memory, and the cost of sending a batch."""

from __future__ import annotations

from typing import NamedTuple

from nbgpudiag.diagnose import limits
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.supply import Supply
from nbgpudiag.diagnose.worker_gain import MIN_WORKER_GAIN, hand_over, worker_gain
from nbgpudiag.record.model import Loader, Machine
from nbgpudiag.record.units import counted, duration

MIN_CORES_FOR_WORKERS = 2  # on one core, a worker that computes only takes turns with the loop
TRACE_WORKERS = 4  # a common first try, for a trace, which does not tell the job's cores


class WorkerAdvice(NamedTuple):
    """What to do about workers, and the code that does it."""

    clause: str  # starts in lower case and has no full stop, to fit into a sentence
    command: str | None = None
    helps: bool = True  # false if the clause only says why workers are no fix
    gain: float | None = None  # the estimated speed-up, if they help and it is known


def advise_on_workers(context: Context, source: Supply) -> WorkerAdvice:
    """Return how many workers to use, or else why other workers would not help."""
    machine = context.record.machine
    loader = source.loader
    if loader is None:
        if _costs_more_to_send(source):
            return _sending_costs_more(source)
        return WorkerAdvice("load through a DataLoader with workers, so that loading overlaps training")
    if context.record.from_trace:
        return _advise_from_trace(loader)

    count = limits.useful_workers(machine, loader, source.waiting or 0.0)
    can_overlap = (machine.cores or 1) >= MIN_CORES_FOR_WORKERS or (source.waiting or 0.0) >= limits.MIN_WAITING_SHARE
    if count > loader.num_workers and can_overlap:
        gain = worker_gain(context, loader, count)
        if gain is None or gain >= MIN_WORKER_GAIN:
            clause = f"load with {counted(count, 'worker')}"
            if loader.iterable:
                clause += " (first make the stream split its items between workers)"
            return WorkerAdvice(clause, f"DataLoader(..., num_workers={count})", gain=gain)

    if _costs_more_to_send(source):
        gain = worker_gain(context, loader, 0) if loader.num_workers else None
        if gain and gain >= MIN_WORKER_GAIN:
            clause = f"load without workers, as {_compare_sending(source)}"
            return WorkerAdvice(clause, "DataLoader(..., num_workers=0)", gain=gain)
        return _sending_costs_more(source)
    if count > loader.num_workers and can_overlap:
        return WorkerAdvice("more workers would gain little here", helps=False)
    return WorkerAdvice(_name_limit(machine, source, loader), helps=False)


def in_order_of_gain(clause: str, gain: float, workers: WorkerAdvice) -> str:
    """Return advice that leads with whichever gains more: the fix in `clause`, or the workers.

    Workers whose gain is unknown lead only over a fix that is not known to gain either.
    """
    if not workers.helps:
        return f"{_as_sentence(clause)} {_as_sentence(workers.clause)}"
    if (workers.gain or MIN_WORKER_GAIN) > gain:
        return f"{_as_sentence(workers.clause)} Or {clause}."
    return f"{_as_sentence(clause)} Or {workers.clause}."


def _as_sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def _costs_more_to_send(source: Supply) -> bool:
    return source.batch_s is not None and source.batch_s < sum(hand_over(source.loader))


def _sending_costs_more(source: Supply) -> WorkerAdvice:
    return WorkerAdvice(f"workers would not help, as {_compare_sending(source)}", helps=False)


def _compare_sending(source: Supply) -> str:
    sending = duration(sum(hand_over(source.loader)))
    return f"sending a batch from one takes about {sending}, which is longer than making it"


def _name_limit(machine: Machine, source: Supply, loader: Loader) -> str:
    """Say what keeps the job from using more workers."""
    if loader.num_workers >= limits.MAX_WORKERS:
        return f"more than {loader.num_workers} workers rarely help one GPU"
    if limits.workers_that_fit(machine, loader) <= loader.num_workers:
        return "ask for more memory or a larger /dev/shm, as no further worker fits"
    if source.mostly_waits:
        return f"the {loader.num_workers} workers mostly wait, so more may help a little, as far as memory allows"
    return f"{limits.advise_more_cores(machine)}, as more workers cannot help on {limits.cores_in_words(machine)}"


def _advise_from_trace(loader: Loader) -> WorkerAdvice:
    """Return advice that names no exact count.

    A trace tells whether there are workers, but neither how many nor how many cores.
    """
    if loader.num_workers:
        return WorkerAdvice("load with more workers, up to one for each of the job's cores")
    return WorkerAdvice(
        "load with workers, up to one for each of the job's cores",
        f"DataLoader(..., num_workers={TRACE_WORKERS})",
    )
