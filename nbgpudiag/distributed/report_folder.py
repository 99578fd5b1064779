"""The private folder in which forked ranks leave their records for the parent."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nbgpudiag.record import storage
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report


class _CachedRecord(NamedTuple):
    file_version: tuple[int, int]  # the file's time of writing, and its inode
    record: Record


class ReportFolder:
    """The parent chooses its name and the first rank creates it, so a run without ranks writes nothing."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"nbgpudiag-ranks-{os.urandom(12).hex()}")
        self._cache: dict[int, _CachedRecord] = {}

    def create(self) -> None:
        self._path.mkdir(0o700, exist_ok=True)

    def write(self, record: Record) -> None:
        """Replace this process's record. If that fails, the parent will say that the rank did not report."""
        with suppress(OSError):
            storage.save(Report(record, ()), self._path / f"{os.getpid()}.json", durable=False)

    def read(self) -> dict[int, Record]:
        """Each rank's latest record, by process id. They are remembered after the folder is removed."""
        if self._path.is_dir():
            for path in self._path.glob("[0-9]*.json"):
                with suppress(OSError, ValueError):
                    self._refresh(path)
        return {pid: cached.record for pid, cached in self._cache.copy().items()}

    def remove(self) -> None:
        """A rank that outlives the run may be writing. Once the folder is renamed, it can add nothing there."""
        closed = self._path.with_suffix(".closed")
        with suppress(OSError):
            self._path.rename(closed)
        shutil.rmtree(closed, ignore_errors=True)

    def _refresh(self, path: Path) -> None:
        pid = int(path.stem)
        status = path.stat()
        version = (status.st_mtime_ns, status.st_ino)
        cached = self._cache.get(pid)
        if cached is None or cached.file_version != version:
            self._cache[pid] = _CachedRecord(version, storage.read(path).record)
