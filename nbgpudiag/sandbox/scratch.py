"""The folders in which reruns may write."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

PREFIX = "nbgpudiag-"
OWNER_FILE = "owner"
FOREIGN_STALE_S = 7 * 86400  # another host's folder on shared storage; no rerun lasts this long


@dataclass(frozen=True)
class Scratch:
    """`folder` is in the temporary folder. `local` is on a node-local disk, for copies of data files."""

    folder: Path
    local: Path

    @classmethod
    def make(cls, local_parent: str | None) -> Scratch:
        """Also removes the folders of kernels that were killed together with their supervisor."""
        temporary = Path(tempfile.gettempdir()).resolve()
        folder = _make_owned(temporary)
        if local_parent and Path(local_parent).resolve() != temporary:
            with suppress(OSError):
                return cls(folder, _make_owned(Path(local_parent).resolve()))
        return cls(folder, folder)

    @property
    def roots(self) -> list[str]:
        return sorted({str(self.folder), str(self.local)})

    @property
    def files(self) -> Path:
        """What one rerun has written, under each file's full path."""
        return self.folder / "files"

    @property
    def temporary(self) -> Path:
        return self.folder / "tmp"

    @property
    def compiler_caches(self) -> Path:
        return self.folder / "caches"

    @property
    def local_copies(self) -> Path:
        return self.local / "data"

    @property
    def log(self) -> Path:
        """The standard error of the rerun's process."""
        return self.folder / "log"

    def remove(self) -> None:
        for root in self.roots:
            shutil.rmtree(root, ignore_errors=True)


def _make_owned(parent: Path) -> Path:
    for owner_file in parent.glob(f"{PREFIX}*/{OWNER_FILE}"):
        with suppress(OSError, ValueError):
            if _is_stale(owner_file):
                shutil.rmtree(owner_file.parent, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    (folder / OWNER_FILE).write_text(f"{_pid_namespace()} {os.getpid()}")
    for name in ("tmp", "data"):
        (folder / name).mkdir()
    return folder


def _pid_namespace() -> str:
    """Names the host and container within which a process id has a meaning."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}:{Path('/proc/self/ns/pid').stat().st_ino}"
    return str(round(psutil.boot_time()))


def _is_stale(owner_file: Path) -> bool:
    namespace, pid = owner_file.read_text().split()
    if namespace != _pid_namespace():
        return time.time() - owner_file.stat().st_mtime > FOREIGN_STALE_S
    return not psutil.pid_exists(int(pid))
