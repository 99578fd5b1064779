"""Whether a file system is mounted on which a signal can make a call fail. Owns `/proc/self/mountinfo`.

FUSE passes any signal on to its daemon, and CIFS gives up waiting for its server. The call then fails with EINTR,
whatever SA_RESTART says, and `os.path.exists` takes that for a missing file.
"""

from __future__ import annotations

import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

MOUNT_TABLE = Path("/proc/self/mountinfo")
# Only a fatal signal ends a wait on these. Any other kind is taken to be interruptible.
_ON_DISK = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "vfat", "exfat", "iso9660", "squashfs", "erofs")
_IN_KERNEL = ("tmpfs", "ramfs", "rootfs", "devtmpfs", "devpts", "mqueue", "hugetlbfs", "nsfs", "rpc_pipefs", "proc")
_UNINTERRUPTIBLE = frozenset({*_ON_DISK, *_IN_KERNEL, "overlay", "nfs", "nfs4"})
_SYSTEM_FOLDERS = ("/proc/", "/sys/")  # many kinds are mounted there, and none holds the user's files


def any_interruptible(mount_table: str) -> bool:
    for line in mount_table.splitlines():
        mount, _, file_system = line.partition(" - ")
        folder = mount.split(" ")[4] + "/"
        kind = file_system.split(" ")[0]
        if kind not in _UNINTERRUPTIBLE and not folder.startswith(_SYSTEM_FOLDERS):
            return True
    return False


class MountWatcher:
    """Keeps `interruptible` up to date, on a thread that sleeps until the mounts change.

    `on_change` is called on that thread before the new table is read, with `interruptible` true meanwhile.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.interruptible = True  # also where the table cannot be read
        self.ever_interruptible = False
        self.thread = threading.Thread(target=self._watch, name="nbgpudiag-mounts", daemon=True)
        self._on_change = on_change
        self._table: BinaryIO | None = None
        self._wake_reader: BinaryIO | None = None
        self._wake_writer: BinaryIO | None = None

    def start(self) -> None:
        reader, writer = os.pipe()
        self._wake_reader = os.fdopen(reader, "rb", buffering=0)
        self._wake_writer = os.fdopen(writer, "wb", buffering=0)
        with suppress(OSError):
            self._table = MOUNT_TABLE.open("rb", buffering=0)
        self._read_table()
        self.thread.start()

    def _read_table(self) -> None:
        if self._table:
            with suppress(OSError, ValueError, IndexError):
                self._table.seek(0)
                self.interruptible = any_interruptible(self._table.read().decode("ascii", "replace"))
        if self.interruptible:
            self.ever_interruptible = True

    def _watch(self) -> None:
        poller = select.poll()
        with suppress(ValueError):  # `stop` has already closed the files
            if self._wake_reader:
                poller.register(self._wake_reader, select.POLLIN)
            if self._table:
                poller.register(self._table, select.POLLPRI)
            while all(event & select.POLLPRI for _, event in poller.poll()):
                self.interruptible = True
                self._on_change()
                self._read_table()

    def stop(self, forked: bool = False) -> None:
        """Safe to repeat. A forked child inherits the files but not the thread."""
        if not forked and self._wake_writer and not self._wake_writer.closed:
            self._wake_writer.write(b".")  # closing it would not do, as a child may hold it too
            if self.thread.is_alive():
                self.thread.join()
        for file in (self._wake_writer, self._wake_reader, self._table):
            if file:
                file.close()
