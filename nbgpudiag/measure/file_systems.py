"""The file system that holds some files, and whether it lies across a network."""

from __future__ import annotations

import os
import stat
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from nbgpudiag.record.model import Storage

# Each path takes a reading of the mount table, and perhaps requests to a file server. More paths would only make the
# vote among mounts surer.
MAX_PATHS = 32

# The kernel's name for each kind of file system that may lie across a network, and the name to show.
_REMOTE_FILE_SYSTEMS = {
    "nfs": "NFS",
    "nfs4": "NFS",
    "lustre": "Lustre",
    "gpfs": "GPFS",
    "beegfs": "BeeGFS",
    "ceph": "CephFS",
    "cifs": "SMB",
    "smb3": "SMB",
    "smbfs": "SMB",
    "panfs": "PanFS",
    "wekafs": "WekaFS",
    "afs": "AFS",
    "dvs": "DVS",
    "9p": "9P",
    "virtiofs": "virtiofs",
    "fuse": "FUSE",
}
# FUSE drivers that only stack or unpack local files, as for the root of a rootless container.
_LOCAL_FUSE_DRIVERS = ("fuse-overlayfs", "squashfuse", "squashfuse_ll", "fuse2fs")


def mount_of(path: str | os.PathLike[str]) -> Storage:
    """Describe the file system that holds `path`. The mount and its kind are None if they cannot be found."""
    resolved = Path(path).resolve()
    file_systems = _read_mounts()
    for folder in (resolved, *resolved.parents):
        if folder not in file_systems:
            continue
        kind, _, driver = file_systems[folder].partition(".")  # as in "fuse.sshfs"
        name = _REMOTE_FILE_SYSTEMS.get(kind, kind)
        return Storage(
            folder=str(resolved),
            mount=str(folder),
            kind=f"{name} ({driver})" if driver else name,
            remote=kind in _REMOTE_FILE_SYSTEMS and driver not in _LOCAL_FUSE_DRIVERS,
        )
    return Storage(folder=str(resolved), mount=None, kind=None, remote=False)


def storage_of(paths: list[str]) -> Storage:
    """Describe the folder that holds these files or folders, of which there must be at least one.

    If they lie on several mounts, a remote mount is preferred, and then the mount that holds the most.
    """
    places = [mount_of(path) for path in paths[:MAX_PATHS]]
    paths_by_mount = Counter(place.mount for place in places)
    chosen = max(places, key=lambda place: (place.remote, paths_by_mount[place.mount]))
    on_chosen_mount = [place.folder for place in places if place.mount == chosen.mount]
    folder = Path(os.path.commonpath(on_chosen_mount))
    if not folder.is_dir():
        folder = folder.parent
    return replace(chosen, folder=str(folder), largest_file_bytes=_largest_file_bytes(on_chosen_mount))


def _largest_file_bytes(paths: list[str]) -> int | None:
    sizes = []
    for path in paths:
        with suppress(OSError):
            status = Path(path).stat()
            if stat.S_ISREG(status.st_mode):
                sizes.append(status.st_size)
    return max(sizes, default=None)


def _read_mounts() -> dict[Path, str]:
    """The type of the file system at each mount point."""
    try:
        partitions = psutil.disk_partitions(all=True)
    except (OSError, psutil.Error):
        return {}
    return {Path(partition.mountpoint): partition.fstype for partition in partitions}
