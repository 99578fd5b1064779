"""Whether a file system is mounted on which a signal can make a call fail. Owns `/proc/self/mountinfo`.

FUSE passes any signal on to its daemon, and CIFS gives up waiting for its server. The call then fails with EINTR,
whatever SA_RESTART says, and `os.path.exists` takes that for a missing file. Such a mount is called interruptible.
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
_MOUNT_POINT_FIELD = 4  # of a line of that table; see proc(5)

# Only a fatal signal ends a wait on these file systems. Any other kind is taken to be interruptible.
_ON_DISK = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "vfat", "exfat", "iso9660", "squashfs", "erofs")
_IN_KERNEL = ("tmpfs", "ramfs", "rootfs", "devtmpfs", "devpts", "mqueue", "hugetlbfs", "nsfs", "rpc_pipefs", "proc")
_UNINTERRUPTIBLE = frozenset({*_ON_DISK, *_IN_KERNEL, "overlay", "nfs", "nfs4"})
_SYSTEM_FOLDERS = ("/proc/", "/sys/")  # many kinds are mounted there, and none holds the user's files


def any_interruptible(mount_table: str) -> bool:
    """Whether the text of a mount table lists an interruptible mount that may hold the user's files."""
    for line in mount_table.splitlines():
        mount_fields, _, file_system_fields = line.partition(" - ")
        folder = mount_fields.split(" ")[_MOUNT_POINT_FIELD] + "/"
        kind, _, _ = file_system_fields.partition(" ")
        if kind not in _UNINTERRUPTIBLE and not folder.startswith(_SYSTEM_FOLDERS):
            return True
    return False


class MountWatcher:
    """Keeps `interruptible` up to date, on a thread that sleeps until the mounts change.

    `on_change` is called on that thread before the new table is read, with `interruptible` true meanwhile.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.interruptible = True  # stays true where the table cannot be read
        self.ever_interruptible = False
        self.thread = threading.Thread(target=self._watch, name="nbgpudiag-mounts", daemon=True)
        self._on_change = on_change
        self._table: BinaryIO | None = None

        # The ends of a pipe, through which `stop` wakes the thread.
        self._stop_reader: BinaryIO | None = None
        self._stop_writer: BinaryIO | None = None

    def start(self) -> None:
        """Read the mount table, and start the thread."""
        reader, writer = os.pipe()
        self._stop_reader = os.fdopen(reader, "rb", buffering=0)
        self._stop_writer = os.fdopen(writer, "wb", buffering=0)
        with suppress(OSError):
            self._table = MOUNT_TABLE.open("rb", buffering=0)
        self._read_table()
        self.thread.start()

    def stop(self, forked: bool = False) -> None:
        """End the thread and close the files. Safe to repeat. A forked child inherits the files but not the thread."""
        writer = self._stop_writer
        if writer and not writer.closed and not forked:
            writer.write(b".")  # closing the pipe would not wake the thread while a child holds it open too
            if self.thread.is_alive():
                self.thread.join()
        for file in (self._stop_writer, self._stop_reader, self._table):
            if file:
                file.close()

    def _watch(self) -> None:
        poller = select.poll()
        with suppress(ValueError):  # `stop` has already closed the files
            if self._stop_reader:
                poller.register(self._stop_reader, select.POLLIN)
            if self._table:
                poller.register(self._table, select.POLLPRI)  # how Linux announces a change of mounts
            while True:
                events = poller.poll()
                only_mounts_changed = all(event & select.POLLPRI for _, event in events)
                if not only_mounts_changed:
                    return
                self.interruptible = True
                self._on_change()
                self._read_table()

    def _read_table(self) -> None:
        """Update `interruptible`, or leave it as it is if the table cannot be read or parsed."""
        if self._table:
            with suppress(OSError, ValueError, IndexError):
                self._table.seek(0)
                text = self._table.read().decode("ascii", "replace")
                self.interruptible = any_interruptible(text)
        if self.interruptible:
            self.ever_interruptible = True
