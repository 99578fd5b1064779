"""Finding which files loading waits for, whatever reads them.

C code opens files unseen, and an audit hook could never be removed. But the path is nearly always in a variable
of the function that waits, or in an attribute of the data set.
"""

from __future__ import annotations

import io
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath
from time import perf_counter, thread_time
from types import FrameType
from typing import Any

from nbgpudiag.runtime import passive
from nbgpudiag.runtime.user_code import local_variables, package_of, stack, user_frame

MAX_LOOKS = 12  # a look may cost a few calls to the slow file system
MAX_TRIES = 6
MAX_PATH_CHARS = 1024  # a longer string is data
# A thread that only queued for a core seems to have waited too. After this many looks in vain, they get a budget.
FREE_LOOKS, BUDGET = 2, 0.003


def _paths_in(value: Any, depth: int) -> Iterator[str]:
    """Strings that may be paths. Nothing of the user's is called, nor any property but those of known readers."""
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if issubclass(kind, str):
        text = str.__str__(value)
        if 0 < len(text) < MAX_PATH_CHARS and (os.sep in text or "." in text):
            yield text
    elif issubclass(kind, PurePath):
        if package == "pathlib" and len(str(value)) < MAX_PATH_CHARS:
            yield str(value)
    elif kind in (io.BufferedReader, io.FileIO, io.TextIOWrapper):
        yield from _paths_in(_name_of_file(value), 0)
    elif package == "h5py":
        yield from _paths_in(value.file.filename if hasattr(kind, "file") and value else None, 0)
    elif package == "numpy":
        strings = getattr(value, "size", 0) and value.dtype.kind in "UO"
        yield from _paths_in(value.flat[0] if strings else getattr(value, "filename", None), 0)
    elif depth > 0:
        if kind in (list, tuple):
            parts = value[:2]
        elif kind is dict:
            parts = list(islice(value.values(), 8))
        elif callable(value) or package in ("builtins", "pandas"):
            parts = []
        else:
            held = {**vars(kind), **passive.attributes(value)}
            parts = [part for name, part in held.items() if not name.startswith("__")]
        for part in parts:
            yield from _paths_in(part, depth - 1)


def _name_of_file(file: Any) -> object:
    """A buffer's `name` asks the stream below it, which may be the user's."""
    if type(file) is io.TextIOWrapper:
        file = file.buffer
    if type(file) is io.BufferedReader:
        file = file.raw
    return passive.attribute(file, "name")


class FileFinder:
    def __init__(self) -> None:
        self.paths: Counter[str] = Counter()
        self.opens_per_batch: int | None = None
        self._looks = self._misses = 0
        self._look_at = 0.0
        self._counted = False

    def look_at(self, leaf: FrameType | None) -> None:
        """Search a stack that has just waited, up to the user's line."""
        if self._looks >= MAX_LOOKS or perf_counter() < self._look_at:
            return
        began, found = thread_time(), self.paths.total()
        values: list[Any] = []
        user = user_frame(leaf)
        for frame in stack(leaf):
            code = frame.f_code
            if code.co_name == "_worker_loop":  # from here on are a worker's queues, and the stack it was forked from
                break
            if package_of(code.co_filename) not in ("nbgpudiag", "importlib"):
                values += local_variables(frame).values()
                if frame is user:
                    values += [frame.f_globals.get(name) for name in code.co_names]
            if frame is user or code.co_name == "fetch":
                break
        self.look_in(values)
        if self.paths.total() == found:
            self._misses += 1
            if self._misses >= FREE_LOOKS:
                self._look_at = perf_counter() + (thread_time() - began) / BUDGET

    def look_in(self, values: list[Any]) -> None:
        self._looks += 1
        nearest_first = (path for depth in (0, 4) for value in values for path in _paths_in(value, depth))
        paths: list[str] = []
        with suppress(Exception):  # such as from a closed file
            paths.extend(islice(nearest_first, 64))
        tried = list(dict.fromkeys(paths))[:MAX_TRIES]
        for exists in (os.path.isfile, os.path.isdir):
            if found := next(filter(exists, tried), None):
                self.paths[str(Path(found).resolve())] += 1
                return

    def count_opens(self) -> None:
        """Count Python's own `open` calls until `stop_counting`; once, since that slows the thread."""
        if not self._counted and sys.getprofile() is None:
            self._counted, self.opens_per_batch = True, 0
            sys.setprofile(self._on_call)

    def _on_call(self, _: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function is io.open:
            self.opens_per_batch = (self.opens_per_batch or 0) + 1

    def stop_counting(self) -> None:
        if sys.getprofile() == self._on_call:
            sys.setprofile(None)
