"""Choosing where each process of a batch job saves its report, and which one prints it."""

from __future__ import annotations

import errno
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from nbgpudiag.cli import launcher
from nbgpudiag.record import storage
from nbgpudiag.record.model import RankId

_OWNER_ONLY = 0o700


@dataclass(frozen=True)
class RankFolder:
    """A folder with a file for each rank, which the printing rank merges."""

    path: Path
    ranks: range  # those that write here; the first one prints
    is_temporary: bool  # removed once its report is printed

    def file_of(self, rank: int) -> Path:
        """Return the file that a rank saves to."""
        return self.path / f"rank-{rank}.json"


@dataclass(frozen=True)
class Destination:
    """Where one process's report goes."""

    file: Path | None = None  # None if it is not saved
    folder: RankFolder | None = None  # None if it is not merged with other ranks' reports
    prints: bool = True


def prepare_destination(save: str | None, rank: RankId | None) -> Destination:
    """Choose this process's destination for `--save`, and make its folder. Raises OSError if saving would fail."""
    if rank is None:
        if not save:
            return Destination()
        file = Path(save).expanduser().absolute()
        storage.check_replaceable(file)
        return Destination(file)

    folder = _make_named_folder(save, rank) if save else _make_temporary_folder(rank)
    if folder is None:
        return Destination()
    file = folder.file_of(rank.rank)
    storage.check_replaceable(file)
    return Destination(file, folder, prints=rank.rank == folder.ranks.start)


def _make_named_folder(save: str, rank: RankId) -> RankFolder:
    path = Path(save).expanduser().absolute()
    if path.is_file():
        raise NotADirectoryError(errno.ENOTDIR, "With several ranks, --save takes a folder", save)
    path.mkdir(parents=True, exist_ok=True)
    return RankFolder(path, range(rank.world_size), is_temporary=False)


def _make_temporary_folder(rank: RankId) -> RankFolder | None:
    """Make a folder for the ranks of one torchrun, so that they print one report. None if that cannot be done."""
    ranks = launcher.ranks_on_node(rank.rank)
    if ranks is None or not hasattr(os, "getuid"):
        return None
    try:
        # The ranks agree on the name because they share a parent. Another user could have made the folder first.
        path = Path(tempfile.gettempdir(), f"nbgpudiag-{os.getuid()}-{os.getppid()}")
        path.mkdir(_OWNER_ONLY, exist_ok=True)
        is_ours = path.lstat().st_uid == os.getuid() and not path.is_symlink()
    except OSError:
        return None
    if not is_ours:
        return None
    return RankFolder(path, ranks, is_temporary=True)
