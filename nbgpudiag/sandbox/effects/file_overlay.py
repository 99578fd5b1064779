"""A rerun's view of the file system: it reads the real files, and all that it changes goes to a scratch folder."""

from __future__ import annotations

import errno
import hashlib
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from nbgpudiag.record.units import size
from nbgpudiag.sandbox.callers import called_by_library
from nbgpudiag.sandbox.effects.scope import refuse
from nbgpudiag.sandbox.scratch import Scratch

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
LARGEST_COPY_BYTES = 4 * 2**30  # more would take much longer than a what-if may
COMPILERS = ("torch._inductor", "torch._dynamo", "torch._functorch", "triton")
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
_FILES_AMONG_DEVICES = ("/dev/shm/", "/dev/fd/", "/proc/self/fd/", "/proc/self/cwd/", "/proc/self/root/")


@dataclass(frozen=True)
class FileView:
    """How one rerun sees the real files."""

    hide_after: float | None = None  # files written since this time seem not to exist
    copy_from: str | None = None  # data files under this folder are read from a local copy


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[os.DirEntry[str]]:
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


def _copy(source: str, target: str) -> None:
    """Copy a file into the scratch folder, or refuse the rerun if there is no room."""
    needed_bytes = os.stat(source).st_size
    room_bytes = min(shutil.disk_usage(os.path.dirname(target)).free, LARGEST_COPY_BYTES)
    if needed_bytes > room_bytes:
        refuse(
            f"The rerun needs its own copy of {source}, which is {size(needed_bytes)}; the limit is "
            f"{size(room_bytes)}. If the cell only reads the file, open it read-only."
        )
    draft = f"{target}.{os.getpid()}"  # another worker may be reading the target
    shutil.copyfile(source, draft)
    os.replace(draft, target)


def _is_data_file(path: str, folder: str) -> bool:
    """Whether this is a file under `folder` that is neither Python's own nor source code."""
    if path.startswith((sys.prefix, sys.base_prefix)) or path.endswith(".py"):
        return False
    return os.path.realpath(path).startswith(folder) and os.path.isfile(path)


def _as_folders(paths: list[str]) -> tuple[str, ...]:
    """With a separator at the end, so that `startswith` compares whole names."""
    return tuple(os.path.join(os.path.abspath(path), "") for path in paths)


class Overlay:
    """Maps the paths that a rerun uses to real ones.

    As in Linux's overlayfs, a path's "upper" is its counterpart in the scratch folder, which hides it once it exists.
    `given` is a path as the user's code passed it, and may be relative or a descriptor. The methods must run
    `outside()`, so that the calls they make reach the real file system.

    It is lenient where the first run has changed the disk: making a folder or file that this run made, or deleting
    one that it deleted, succeeds as it did then.
    """

    def __init__(self, scratch: Scratch, compiler_caches: list[str]) -> None:
        """In `compiler_caches`, and nowhere else, the compilers write real files."""
        self.view = FileView()
        self._root = str(scratch.files)
        self._local_copies = str(scratch.local_copies)
        self._scratch = _as_folders(scratch.roots)
        self._compiler_caches = _as_folders(compiler_caches)
        self._gone: set[str] = set()  # the paths that the rerun has removed
        self._made: set[str] = set()  # the folders that it has made

    def reset(self, view: FileView) -> None:
        """Forget what the last rerun did."""
        shutil.rmtree(self._root, ignore_errors=True)
        self._gone.clear()
        self._made.clear()
        self.view = view

    @contextmanager
    def showing_new_files(self) -> Iterator[None]:
        """Inside, no file is hidden for having been written since the cell's start."""
        view = self.view
        self.view = replace(view, hide_after=None)
        try:
            yield
        finally:
            self.view = view

    def _logical(self, given: Any) -> str | None:
        """The absolute path that the user means, or None for what is left to the real file system."""
        if not isinstance(given, str | bytes | os.PathLike) or given == "":
            return None
        path: str = os.path.abspath(os.fsdecode(given))
        folder = path + os.sep
        if folder.startswith(self._root + os.sep):
            return path[len(self._root) :] or os.sep
        if folder.startswith(self._scratch):
            return None
        if folder.startswith(_SYSTEM_FOLDERS) and not path.startswith(_FILES_AMONG_DEVICES):
            return None
        if path.startswith(("/dev/fd/", "/proc/self/fd/")) and not os.path.isfile(path):
            return None
        if folder.startswith(self._compiler_caches) and called_by_library(COMPILERS):
            return None
        return path

    def _upper(self, path: str) -> str:
        return self._root + os.path.splitdrive(path)[1]

    def allows(self, given: Any) -> bool:
        """Whether writing here, for real, harms nothing."""
        if self._logical(given) is None:
            return True
        return os.path.abspath(os.fsdecode(given)).startswith(self._root + os.sep)

    def _hidden(self, path: str) -> bool:
        """Whether the real file at this path seems not to exist."""
        return self._is_too_new(path) or self._is_gone(path)

    def _is_too_new(self, path: str) -> bool:
        if self.view.hide_after is None:
            return False
        try:
            status = os.stat(path)
        except OSError:
            return False
        return stat.S_ISREG(status.st_mode) and status.st_mtime >= self.view.hide_after

    def _is_gone(self, path: str) -> bool:
        """Whether the rerun has removed this path, or a folder above it."""
        if not self._gone:
            return False
        while path not in self._gone:
            parent = os.path.dirname(path)
            if parent == path:
                return False
            path = parent
        return True

    def seen(self, given: Any) -> Any:
        """Where to look for `given`."""
        path = self._logical(given)
        return given if path is None else self._seen(given, path)

    def _seen(self, given: Any, path: str) -> Any:
        upper = self._upper(path)
        if self._hidden(path):
            return upper
        if os.access(upper, os.F_OK):
            is_folder_in_both = os.path.isdir(upper) and os.path.isdir(path)  # `scandir` merges the two
            if not is_folder_in_both:
                return upper
        if self.view.copy_from:
            local_copy = self._local_copy(path)
            if os.access(local_copy, os.F_OK):
                return local_copy
        was_given_as_upper = os.fsdecode(given).startswith(self._root)
        return path if was_given_as_upper else given

    def _local_copy(self, path: str) -> str:
        name = hashlib.sha256(os.fsencode(path)).hexdigest()[:24] + os.path.splitext(path)[1]
        return os.path.join(self._local_copies, name)

    def readable(self, given: Any) -> Any:
        """Where to read `given`. With `copy_from`, a data file is copied first."""
        path = self._logical(given)
        if path is None:
            return given
        found = self._seen(given, path)
        copy_from = self.view.copy_from
        if copy_from and found is given and _is_data_file(path, copy_from):
            found = self._local_copy(path)
            _copy(path, found)
        return found

    def writable(self, given: Any, keep: bool = False) -> Any:
        """Where to write `given`. With `keep`, what the real file holds is there."""
        path = self._logical(given)
        if path is None:
            return given
        upper = self._upper(path)
        os.makedirs(os.path.dirname(upper), exist_ok=True)
        if not os.path.lexists(upper) and not self._hidden(path):
            if os.path.isdir(path):
                os.makedirs(upper, exist_ok=True)
            elif keep and os.path.isfile(path):
                _copy(path, upper)
        return upper

    def writable_tree(self, given: Any) -> Any:
        """Where to write `given`, with all that it holds if it is a folder."""
        upper = self.writable(given, keep=True)
        if upper is not given and os.path.isdir(upper) and not os.path.islink(upper):
            for name in self.listdir(given):
                self.writable_tree(os.path.join(given, name))
        return upper

    def for_mode(self, given: Any, mode: str) -> Any:
        """Where to open `given` with this mode of `open`."""
        if "w" in mode or "x" in mode:
            return self.writable(given)
        if "a" in mode or "+" in mode:
            return self.writable(given, keep=True)
        return self.readable(given)

    def for_flags(self, given: Any, flags: int) -> Any:
        """Where to open `given` with these flags of `os.open`."""
        if flags & WRITING:
            starts_empty = flags & (os.O_TRUNC | os.O_EXCL)
            return self.writable(given, keep=not starts_empty)
        return self.readable(given)

    def scandir(self, given: Any = ".") -> Any:
        """List a real folder without what is hidden, and with what the rerun has written there."""
        path = self._logical(given)
        if path is None:
            return os.scandir(given)
        may_differ = self._gone or self.view.hide_after or os.path.isdir(self._upper(path))
        if not may_differ:
            return os.scandir(given)

        entries = {entry.name: entry for entry in os.scandir(self.seen(given))}
        if not self._hidden(path):
            entries = {name: entry for name, entry in entries.items() if not self._hidden(os.path.join(path, name))}
        with suppress(FileNotFoundError):
            for entry in os.scandir(self._upper(path)):
                is_folder_in_both = entry.name in entries and entry.is_dir(follow_symlinks=False)
                if not is_folder_in_both:
                    entries[entry.name] = entry
        return _Entries(list(entries.values()))

    def listdir(self, given: Any = ".") -> list[str]:
        with self.scandir(given) as entries:
            return [entry.name for entry in entries]

    def mkdir(self, given: Any, mode: int = 0o777) -> None:
        path = self._logical(given)
        if path is None:
            os.mkdir(given, mode)
        elif path in self._made or os.path.isfile(self.seen(given)):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fspath(given))
        else:
            os.makedirs(self._upper(path), exist_ok=True)
            self._made.add(path)

    def remove(self, given: Any, *_: Any, **__: Any) -> None:
        """Remove a file, or a folder with all that it holds."""
        path = self._logical(given)
        target = given if path is None else self._upper(path)
        with suppress(FileNotFoundError):
            if os.path.isdir(target) and not os.path.islink(target):
                shutil.rmtree(target)
            else:
                os.remove(target)
        if path is not None:
            self._forget(path)

    def rmdir(self, given: Any) -> None:
        if os.path.isdir(self.seen(given)) and self.listdir(given):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), os.fspath(given))
        self.remove(given)

    def _forget(self, path: str) -> None:
        self._gone.add(path)
        self._made = {made for made in self._made if not (made + os.sep).startswith(path + os.sep)}

    def rename(self, source: Any, target: Any) -> None:
        old = self._logical(source)
        new = self._logical(target)
        if old is None and new is None:
            os.replace(source, target)
            return
        if old == new:
            return
        moved = source if old is None else self.writable_tree(old)
        if not os.path.lexists(moved):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(source))
        if new is not None:
            self.remove(new)
        shutil.move(moved, self.writable(target))
        if old is not None:
            self._forget(old)

    def symlink(self, source: Any, link: Any, *_: Any, **__: Any) -> None:
        """It points into the scratch folder, so that nothing can be written through it."""
        source = os.path.join(os.path.dirname(os.path.abspath(link)), source)
        os.symlink(self.writable(source, keep=True), self.writable(link))

    def link(self, source: Any, link: Any, **_: Any) -> None:
        _copy(self.seen(source), self.writable(link))
