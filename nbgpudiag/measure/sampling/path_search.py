"""Finding strings that may be file paths in the user's objects, without running the user's code."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from typing import Any

from nbgpudiag.runtime import passive

MAX_PATH_CHARS = 1024  # a longer string is data

# A data set may hold millions of paths, and any of them tells where the files are. So only the first are searched:
# few in a sequence, whose items are alike, and more in a dict, which may hold settings of several kinds.
MAX_SEQUENCE_ITEMS = 2
MAX_DICT_VALUES = 8

_FILE_TYPES = (io.BufferedReader, io.FileIO, io.TextIOWrapper)
_UNSEARCHED_PACKAGES = ("builtins", "pandas")
_STRING_DTYPE_KINDS = "UO"  # NumPy's codes for text, and for objects


def paths_in(value: Any, depth: int) -> Iterator[str]:
    """Yield the strings that may be paths in `value`, through at most `depth` levels of containers and attributes.

    Nothing of the user's is called, nor any property but those of known readers. A closed file may raise.
    """
    kind = type(value)
    package, _, _ = str(kind.__module__).partition(".")
    if issubclass(kind, str):
        text = str.__str__(value)  # a subclass may override `__str__`
        if _looks_like_path(text):
            yield text
    elif issubclass(kind, PurePath):
        if package == "pathlib" and len(str(value)) < MAX_PATH_CHARS:
            yield str(value)
    elif kind in _FILE_TYPES:
        yield from paths_in(_open_file_name(value), depth=0)
    elif package == "h5py":
        yield from paths_in(_hdf5_file_name(value), depth=0)
    elif package == "numpy":
        yield from paths_in(_array_file_name(value), depth=0)
    elif depth > 0:
        for member in _members(value, package):
            yield from paths_in(member, depth - 1)


def _looks_like_path(text: str) -> bool:
    if len(text) >= MAX_PATH_CHARS:
        return False
    return os.sep in text or "." in text


def _open_file_name(file: Any) -> object:
    """The name of a file object's raw stream. A buffer's own `name` asks that stream, which may be the user's."""
    if type(file) is io.TextIOWrapper:
        file = file.buffer
    if type(file) is io.BufferedReader:
        file = file.raw
    return passive.attribute(file, "name")


def _hdf5_file_name(node: Any) -> object:
    """The file of an h5py file, group or data set, or None."""
    if hasattr(type(node), "file") and node:  # it is false once closed
        return node.file.filename
    return None


def _array_file_name(array: Any) -> object:
    """The first item of an array that may hold strings, the file of a memory-mapped array, or None."""
    has_items = getattr(array, "size", 0)
    if has_items and array.dtype.kind in _STRING_DTYPE_KINDS:
        return array.flat[0]
    return getattr(array, "filename", None)


def _members(value: Any, package: str) -> list[Any]:
    """A container's first items, or the attributes stored in an object and its class."""
    kind = type(value)
    if kind in (list, tuple):
        return list(value[:MAX_SEQUENCE_ITEMS])
    if kind is dict:
        return list(islice(value.values(), MAX_DICT_VALUES))
    if callable(value) or package in _UNSEARCHED_PACKAGES:
        return []
    stored = {**vars(kind), **passive.attributes(value)}
    return [member for name, member in stored.items() if not name.startswith("__")]
