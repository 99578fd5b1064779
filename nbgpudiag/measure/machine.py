"""The machine as the job may use it: cores, memory and scratch space, from the operating system, cgroups and Slurm."""

from __future__ import annotations

import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from nbgpudiag.measure.file_systems import mount_of
from nbgpudiag.record.host_memory import MemoryRoom
from nbgpudiag.record.model import Machine

# Where schedulers and sites name a job's node-local folder, the most specific first.
_SCRATCH_VARIABLES = ("SLURM_TMPDIR", "LOCAL_SCRATCH", "PBS_JOBFS", "TMPDIR")
_SHARED_MEMORY = Path("/dev/shm")

# In cpu.stat, each version's key for the time throttled, and its units in a second.
_THROTTLE_KEYS = {"throttled_usec": 1e6, "throttled_time": 1e9}
# Each version's files for the memory limit and for the memory in use.
_MEMORY_FILES = (
    ("memory.max", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
)
_NO_MEMORY_LIMIT_BYTES = 2**62  # version 1 writes nearly 2**63 for no limit


class _Membership(NamedTuple):
    """One line of /proc/self/cgroup."""

    controllers: str  # separated by commas; empty in version 2, which has one hierarchy for all
    group: Path  # relative to the hierarchy's root


class Cgroup:
    """The limits of this process's control groups, version 1 or 2. An ancestor's limit binds too.

    `root` is the folder that holds `proc` and `sys`.
    """

    def __init__(self, root: Path = Path("/")) -> None:
        self._hierarchies = root / "sys/fs/cgroup"
        self._memberships: list[_Membership] = []
        for line in _read_words(root / "proc/self/cgroup"):
            if line.count(":") >= 2:
                _hierarchy_id, controllers, group = line.split(":", 2)
                self._memberships.append(_Membership(controllers, Path(group.lstrip("/"))))

    def cores(self) -> float | None:
        """The CPU quota in cores, or None if there is no quota."""
        quotas = [_read_quota(folder) for folder in self._folders("cpu")]
        return min((quota for quota in quotas if quota is not None), default=None)

    def throttled_s(self) -> float | None:
        """For how long the CPU quota has paused the group since it was made, or None if that is not reported."""
        totals_s = []
        for folder in self._folders("cpu"):
            stats = _read_stats(folder / "cpu.stat")
            for key, units_per_s in _THROTTLE_KEYS.items():
                if key in stats:
                    totals_s.append(int(stats[key]) / units_per_s)
        return max(totals_s, default=None)

    def memory_rooms(self) -> Iterator[MemoryRoom]:
        """What is left under each memory limit. Cached files count as free, since the kernel drops them on demand."""
        for limit_file, usage_file in self._memory_files:
            limit = _read_words(limit_file)
            if not (limit and limit[0].isdigit()):  # version 2 writes "max" for no limit
                continue
            limit_bytes = int(limit[0])
            if limit_bytes < _NO_MEMORY_LIMIT_BYTES and (usage := _read_words(usage_file)):
                held_bytes = int(usage[0]) - _read_cached_bytes(usage_file.parent)
                yield MemoryRoom(limit_bytes, max(0, limit_bytes - held_bytes), "cgroup")

    @cached_property
    def _memory_files(self) -> list[tuple[Path, Path]]:
        """The files of each memory limit and its usage. They are polled, and most candidates do not exist."""
        candidates = [
            (folder / limit, folder / usage) for folder in self._folders("memory") for limit, usage in _MEMORY_FILES
        ]
        return [files for files in candidates if os.access(files[0], os.R_OK)]

    def _folders(self, controller: str) -> Iterator[Path]:
        """The folders of this process's group for `controller`, and of its ancestors. Some may not exist."""
        for controllers, group in self._memberships:
            if not controllers or controller in controllers.split(","):
                for path in (group, *group.parents):
                    yield self._hierarchies / controllers / path


def _read_quota(folder: Path) -> float | None:
    words = _read_words(folder / "cpu.max")
    if not words:  # version 1 keeps the two numbers in two files
        words = _read_words(folder / "cpu.cfs_quota_us")
        words += _read_words(folder / "cpu.cfs_period_us")
    if len(words) != 2:
        return None
    quota_us, period_us = words
    if not quota_us.isdigit():  # "max" or "-1" stands for no quota
        return None
    return int(quota_us) / int(period_us)


def _read_cached_bytes(folder: Path) -> int:
    stats = _read_stats(folder / "memory.stat")
    cached_bytes = 0
    for key in ("inactive_file", "active_file", "slab_reclaimable"):
        # In version 1, only the figures with the prefix include the group's descendants.
        figure = stats.get(f"total_{key}") or stats.get(key, "0")
        cached_bytes += int(figure)
    return cached_bytes


def _read_stats(path: Path) -> dict[str, str]:
    """Read a file that has a key and a value on each line."""
    words = _read_words(path)
    return dict(zip(words[::2], words[1::2]))


def _read_words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


class _CoreLimit(NamedTuple):
    cores: float | None
    source: str | None  # None for the host's own count


class _ScratchFolder(NamedTuple):
    folder: str | None
    variable: str | None  # the environment variable that names it


def describe(cgroup: Cgroup | None = None) -> Machine:
    """Read the job's limits, its free memory and its software's versions. `cgroup` defaults to this process's own."""
    if cgroup is None:
        cgroup = Cgroup()
    core_limit = _find_core_limit(cgroup)
    scratch = _find_scratch_folder()
    return Machine(
        cores=core_limit.cores,
        cores_limited_by=core_limit.source,
        host_cores=os.cpu_count(),
        torch_threads=torch.get_num_threads(),
        memory_free_bytes=_read_free_memory_bytes(cgroup),
        shm_free_bytes=shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else None,
        local_folder=scratch.folder,
        local_variable=scratch.variable,
        job_ends_at=_read_positive_variable("SLURM_JOB_END_TIME"),
        versions=_read_versions(),
    )


def _find_core_limit(cgroup: Cgroup) -> _CoreLimit:
    """The tightest limit on cores. Of equal limits the earliest listed is named, as it tends to cause the others."""
    slurm_cores = _read_positive_variable("SLURM_CPUS_PER_TASK") or _read_positive_variable("SLURM_CPUS_ON_NODE")
    affinity_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    limits = (
        _CoreLimit(os.cpu_count(), source=None),
        _CoreLimit(slurm_cores, source="Slurm"),
        _CoreLimit(affinity_cores, source="affinity"),
        _CoreLimit(cgroup.cores(), source="quota"),
    )
    return min(limits, key=lambda limit: limit.cores or float("inf"))


def read_enforced_room(cgroup: Cgroup) -> MemoryRoom | None:
    """The least memory that the cgroups and the host leave the job."""
    rooms = list(cgroup.memory_rooms())
    with suppress(OSError, psutil.Error):
        host = psutil.virtual_memory()
        rooms.append(MemoryRoom(host.total, host.available, "host"))
    return min(rooms, key=lambda room: room.free_bytes, default=None)


def within_allocation(enforced: MemoryRoom | None, job_bytes: int) -> MemoryRoom | None:
    """The lesser of `enforced` and what Slurm's allocation leaves a job that holds `job_bytes`."""
    granted_bytes = _read_slurm_memory_bytes()
    if not granted_bytes:
        return enforced
    allocated = MemoryRoom(granted_bytes, max(0, granted_bytes - job_bytes), "Slurm")
    return enforced if enforced and enforced.free_bytes <= allocated.free_bytes else allocated


def _read_free_memory_bytes(cgroup: Cgroup) -> int | None:
    resident_bytes = 0
    with suppress(OSError, psutil.Error):
        resident_bytes = psutil.Process().memory_info().rss
    room = within_allocation(read_enforced_room(cgroup), resident_bytes)
    return room.free_bytes if room else None


def _read_slurm_memory_bytes() -> int | None:
    """Slurm states its allocation in MiB, for the node or for each core."""
    core_mib = _read_positive_variable("SLURM_MEM_PER_CPU") or 0
    cores = _read_positive_variable("SLURM_CPUS_ON_NODE") or 0
    granted_mib = _read_positive_variable("SLURM_MEM_PER_NODE") or core_mib * cores
    return granted_mib * 2**20 or None


def _find_scratch_folder() -> _ScratchFolder:
    """The first temporary folder that is writable and on a local file system."""
    candidates = [_ScratchFolder(os.environ.get(name), name) for name in _SCRATCH_VARIABLES]
    candidates.append(_ScratchFolder(tempfile.tempdir or "/tmp", variable=None))
    for candidate in candidates:
        folder = candidate.folder
        if folder and os.access(folder, os.W_OK) and not mount_of(folder).remote:
            return candidate
    return _ScratchFolder(folder=None, variable=None)


def _read_versions() -> dict[str, str]:
    versions = {
        "Python": platform.python_version(),
        "PyTorch": str(torch.__version__),
    }
    if torch.version.cuda:
        versions["CUDA"] = torch.version.cuda
    return versions


def _read_positive_variable(name: str) -> int | None:
    """An environment variable's value, if that is a whole number above zero."""
    text = os.environ.get(name, "")
    if text.isdigit() and int(text) > 0:
        return int(text)
    return None
