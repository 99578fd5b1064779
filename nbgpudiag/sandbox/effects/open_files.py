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


def _identity(descriptor: int) -> tuple[int, int] | None:
    """Which regular file this is, if it is one and no standard stream."""
    found = os.fstat(descriptor)
    return (found.st_dev, found.st_ino) if descriptor > 2 and stat.S_ISREG(found.st_mode) else None


def descriptors() -> dict[int, tuple[int, int]]:
    """This process's open regular files."""
    found = {}
    with suppress(OSError):
        for path in Path("/dev/fd").iterdir():
            with suppress(OSError):
                if identity := _identity(int(path.name)):
                    found[int(path.name)] = identity
    return found


def readers() -> dict[int, str | None]:
    """For each of those, its path if it is only read, and None if it is written to."""
    found: dict[int, str | None] = {}
    for descriptor in descriptors():
        link = Path(f"/proc/self/fd/{descriptor}")
        with suppress(OSError):
            found[descriptor] = None if link.lstat().st_mode & stat.S_IWUSR else str(link.readlink())
    return found


def discard_writes(replace: Callable[[Any, str, Callable[..., Any]], None]) -> None:
    """In the kernel's own process: a rerun's writes to the files that are open now go nowhere."""
    older = set(descriptors().values())
    write = os.write
    replace(
        os, "write", lambda descriptor, data: len(data) if _identity(descriptor) in older else write(descriptor, data)
    )
    for file in [value for value in gc.get_objects() if type(value) in _WRITERS]:
        with suppress(OSError, ValueError):
            if file.writable() and _identity(file.fileno()):
                replace(file, "write", len)
                for name in ("writelines", "truncate", "close"):
                    replace(file, name, lambda *_: None)
