"""What torchrun and srun tell a process about its place in a job, through environment variables."""

from __future__ import annotations

import os
import socket

from nbgpudiag.record.model import RankId

_NO_RUN_ID = "none"  # torchrun's default for TORCHELASTIC_RUN_ID


def launched_as() -> RankId | None:
    """Return this process's rank if torchrun started it or if it is one of several, and otherwise None."""
    rank = _read_rank("RANK", "WORLD_SIZE")
    if rank and (rank.world_size > 1 or "TORCHELASTIC_RUN_ID" in os.environ):
        return rank
    rank = _read_rank("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    if rank and rank.world_size > 1:
        return rank
    return None


def ranks_on_node(rank: int) -> range | None:
    """Return the ranks that the same torchrun started as this one, or None under another launcher."""
    local_rank = _read_integer("LOCAL_RANK")
    local_count = _read_integer("LOCAL_WORLD_SIZE")
    if local_rank is None or local_count is None:
        return None
    first = rank - local_rank
    return range(first, first + local_count)


def _read_rank(rank_variable: str, size_variable: str) -> RankId | None:
    rank = _read_integer(rank_variable)
    world_size = _read_integer(size_variable)
    if rank is None or world_size is None:
        return None
    return RankId(rank, world_size, host=socket.gethostname(), job=_job_name())


def _job_name() -> str | None:
    ids = [os.environ.get("SLURM_JOB_ID"), os.environ.get("TORCHELASTIC_RUN_ID")]
    known_ids = [job_id for job_id in ids if job_id and job_id != _NO_RUN_ID]
    return "/".join(known_ids) or None


def _read_integer(variable: str) -> int | None:
    try:
        return int(os.environ[variable])
    except (KeyError, ValueError):
        return None
