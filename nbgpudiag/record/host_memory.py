"""The host memory that a job holds over time, and the limit on it, as frozen dataclasses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from nbgpudiag.record.units import size

_LIMIT_NAMES = {"cgroup": "the job's", "Slurm": "the allocation's", "host": "the machine's"}


@dataclass(frozen=True)
class MemoryRoom:
    """The limit on host memory that leaves the job least. Cached files count as free, since the kernel drops them."""

    limit_bytes: int
    free_bytes: int
    source: Literal["cgroup", "Slurm", "host"]

    def __str__(self) -> str:
        return f"{_LIMIT_NAMES[self.source]} {size(self.limit_bytes)}"


@dataclass(frozen=True)
class HostReading:
    """What the process and its descendants hold at one moment. No page counts twice, and no file's pages count."""

    time_s: float
    own_bytes: int  # resident, and private to this process or inherited from it
    allocated_bytes: int  # what the process has asked for, whether it has touched it or not
    shared_bytes: int = 0  # shared memory that it has come to hold during the run, such as the workers' batches
    worker_bytes: int = 0  # private to one of its descendants
    inherited_bytes: int = 0  # what forked descendants still share, and would each copy by writing to it

    @property
    def job_bytes(self) -> int:
        return self.own_bytes + self.shared_bytes + self.worker_bytes


@dataclass(frozen=True)
class HostMemory:
    """A bounded series of readings, and the room that the job has."""

    readings: tuple[HostReading, ...]
    room: MemoryRoom  # at the latest look
    least_room: MemoryRoom
