"""Files that the kernel has open, which a rerun may know by a descriptor's number or through a library."""

from __future__ import annotations

import gc
import io
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_WRITERS = (io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_STANDARD_STREAMS = (0, 1, 2)


def _identity(descriptor: int) -> tuple[int, int] | None:
    """Which regular file this is, if it is one and no standard stream."""
    status = os.fstat(descriptor)
    if descriptor in _STANDARD_STREAMS or not stat.S_ISREG(status.st_mode):
        return None
    return status.st_dev, status.st_ino


def descriptors() -> dict[int, tuple[int, int]]:
    """Return the device and inode of each of this process's open regular files, by its descriptor."""
    found = {}
    with suppress(OSError):
        for path in Path("/dev/fd").iterdir():
            with suppress(OSError):
                if identity := _identity(int(path.name)):
                    found[int(path.name)] = identity
    return found


def readers() -> dict[int, str | None]:
    """Return, for each of `descriptors`, its path if it is only read, and None if it is written to."""
    found: dict[int, str | None] = {}
    for descriptor in descriptors():
        link = Path(f"/proc/self/fd/{descriptor}")
        with suppress(OSError):
            is_writable = link.lstat().st_mode & stat.S_IWUSR  # the link's mode tells how the file was opened
            found[descriptor] = None if is_writable else str(link.readlink())
    return found


def discard_writes(replace: Callable[[Any, str, Callable[..., Any]], None]) -> None:
    """In the kernel's own process: a rerun's writes to the files that are open now go nowhere."""
    older = set(descriptors().values())
    write = os.write

    def write_unless_older(descriptor: int, data: Any) -> int:
        if _identity(descriptor) in older:
            return len(data)
        return write(descriptor, data)

    replace(os, "write", write_unless_older)
    for file in [value for value in gc.get_objects() if type(value) in _WRITERS]:
        with suppress(OSError, ValueError):
            if file.writable() and _identity(file.fileno()):
                replace(file, "write", len)  # it reports that all was written
                for name in ("writelines", "truncate", "close"):
                    replace(file, name, lambda *_: None)
