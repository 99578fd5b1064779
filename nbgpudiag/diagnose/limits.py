"""How many DataLoader workers a job's cores and memory allow, and those limits in words."""

from __future__ import annotations

import math

from nbgpudiag.record.model import Loader, Machine
from nbgpudiag.record.units import counted

MAX_WORKERS = 16  # more rarely help one GPU, and each is a copy of the process
WORKER_BYTES = 256 * 2**20  # the part of a forked worker's memory that becomes its own, roughly
MEMORY_SAFETY_FACTOR = 2  # workers may fill half of what is free, since running out kills the job
DEFAULT_PREFETCH_FACTOR = 2  # PyTorch's
MIN_CORES_TO_RESERVE_ONE = 3  # with fewer, keeping a core for the loop would cost half of the workers or all
# A worker is taken to compute for at least this share of its time, which allows five workers a core. More would gain
# little, and would crowd the cores once the files are cached.
MIN_COMPUTING_SHARE = 0.2
MIN_WAITING_SHARE = 1 / 3  # from here, three workers keep two cores busy; less waiting may be noise


def workers_that_fit(machine: Machine, loader: Loader) -> int:
    """Return how many workers fit in /dev/shm and in memory, with their prefetched batches."""
    prefetched_batches = loader.prefetch_factor or DEFAULT_PREFETCH_FACTOR
    batches_per_worker = prefetched_batches + 1  # and the one that it is making
    batches_bytes = (loader.batch_bytes or 0) * batches_per_worker
    return min(
        _count_that_fits(machine.shm_free_bytes, batches_bytes),
        _count_that_fits(machine.memory_free_bytes, batches_bytes + WORKER_BYTES),
    )


def useful_workers(machine: Machine, loader: Loader, waiting_share: float = 0.0) -> int:
    """Return how many workers the job can keep busy, if each waits for I/O for `waiting_share` of its time.

    That is one for each core that the loop does not need, and more if they often wait, as far as memory allows.
    """
    cores = max(1, math.floor(machine.cores or 1))
    if cores >= MIN_CORES_TO_RESERVE_ONE:
        cores -= 1
    wanted = cores
    if waiting_share >= MIN_WAITING_SHARE:
        computing_share = max(MIN_COMPUTING_SHARE, 1 - waiting_share)
        wanted = math.ceil(cores / computing_share)
    return min(wanted, workers_that_fit(machine, loader))


def cores_in_words(machine: Machine) -> str:
    """Return the job's cores and what limits them, such as "2 cores (a CPU quota)"."""
    cores = counted(machine.cores or 1, "core")
    if machine.cores_limited_by == "quota":
        return f"{cores} (a CPU quota)"
    if machine.cores_limited_by == "Slurm":
        return f"{cores} (Slurm's allocation)"
    if machine.cores_limited_by == "affinity":
        return f"{cores} of the host's {machine.host_cores}"
    return cores


def advise_more_cores(machine: Machine) -> str:
    """Return how this job's user can get more cores, as a clause."""
    is_slurm_job = machine.cores_limited_by == "Slurm" or machine.job_ends_at is not None
    if is_slurm_job:
        return "ask Slurm for more cores (--cpus-per-task)"
    return "start a server or job with more cores"


def _count_that_fits(free_bytes: int | None, worker_bytes: int) -> int:
    if free_bytes is None or not worker_bytes:
        return MAX_WORKERS
    return min(MAX_WORKERS, free_bytes // (MEMORY_SAFETY_FACTOR * worker_bytes))
