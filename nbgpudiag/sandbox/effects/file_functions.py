"""Python's own file functions, in forms that go through a rerun's overlay."""

from __future__ import annotations

import io
import os
import shutil
from collections.abc import Callable
from typing import Any

from nbgpudiag.sandbox.effects.file_overlay import Overlay
from nbgpudiag.sandbox.effects.scope import call_outside, outside

Function = Callable[..., Any]
_real_open = io.open
_READING_CALLS = ("stat", "lstat", "access", "readlink", "chdir", "listxattr", "getxattr", "statvfs")
_METADATA_CHANGES = ("chmod", "chown", "lchown", "utime", "setxattr", "removexattr")
_PATH_KEYWORDS = ("path", "file", "src", "dst")


def replacements(overlay: Overlay) -> dict[Function, Function]:
    """For each of them, what a rerun calls instead."""
    table: dict[Function, Function] = {
        os.remove: overlay.remove,
        os.unlink: overlay.remove,
        shutil.rmtree: overlay.remove,
        os.rename: overlay.rename,
        os.replace: overlay.rename,
        os.scandir: overlay.scandir,
        os.listdir: overlay.listdir,
        os.mkdir: overlay.mkdir,
        os.rmdir: overlay.rmdir,
        os.link: overlay.link,
        os.symlink: overlay.symlink,
        os.truncate: _with_redirected_path(os.truncate, lambda path: overlay.writable(path, keep=True)),
        os.open: _descriptor_opener(overlay),
        _real_open: _opener(overlay),
    }
    for function in _in_os(_READING_CALLS):
        table[function] = _with_redirected_path(function, overlay.seen)
    for function in _in_os(_METADATA_CHANGES):
        table[function] = _only_in_scratch(function, overlay)
    return {original: _with_plain_arguments(original, instead) for original, instead in table.items()}


def _in_os(names: tuple[str, ...]) -> list[Function]:
    return [getattr(os, name) for name in names if hasattr(os, name)]


def _with_redirected_path(original: Function, locate: Callable[[Any], Any]) -> Function:
    """Return a form of `original` that works on `locate(path)`."""
    return lambda path, *args, **kwargs: original(locate(path), *args, **kwargs)


def _only_in_scratch(original: Function, overlay: Overlay) -> Function:
    """Return a form of `original` that changes the rerun's own files, and does nothing to real ones."""

    def change(path: Any, *args: Any, **kwargs: Any) -> None:
        found = overlay.seen(path)
        if overlay.allows(found) and not isinstance(path, int):
            original(found, *args, **kwargs)
        else:
            os.stat(found)  # `Path.touch` relies on the error

    return change


def _descriptor_opener(overlay: Overlay) -> Function:
    def open_descriptor(path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        return os.open(overlay.for_flags(path, flags), flags, *args, **kwargs)

    return open_descriptor


def _opener(overlay: Overlay) -> Function:
    def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        opener = kwargs.get("opener")
        if not opener:
            return _real_open(overlay.for_mode(file, mode), mode, *args, **kwargs)
        # The opener chooses the file, as `tempfile`'s does, and its own calls must be redirected.
        kwargs["opener"] = lambda _, flags: opener(file, flags)
        with outside(False):
            return _real_open(os.devnull, mode, *args, **kwargs)

    return open_file


def _with_plain_arguments(original: Function, instead: Function) -> Function:
    """Return a function that calls `instead` outside the rerun, with paths by position and without `dir_fd`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args += tuple(kwargs.pop(name) for name in _PATH_KEYWORDS if name in kwargs)
            if any(name.endswith("dir_fd") and value is not None for name, value in kwargs.items()):
                return original(*args, **kwargs)  # the audit hook refuses it if it writes
            kwargs = {name: value for name, value in kwargs.items() if not name.endswith("dir_fd")}
        return call_outside(instead, *args, **kwargs)

    return call
