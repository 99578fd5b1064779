"""Finding which files data loading waits for, whatever reads them, and how many it opens for a batch.

C code opens files unseen, and an audit hook could never be removed. But the path is nearly always in a variable
of the function that waits, or in an attribute of the data set.
"""

from __future__ import annotations

import io
import os
import sys
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from time import perf_counter, thread_time
from types import FrameType
from typing import Any

from nbgpudiag.measure.sampling.path_search import paths_in
from nbgpudiag.runtime.user_code import OURS, local_variables, package_of, stack, user_frame, uses_own_snapshot

# A search may cost a few calls to the slow file system. These limits trade that cost against missing the files.
MAX_SEARCHES = 12  # in one process
MAX_CANDIDATES = 64  # strings gathered in one search, repeats included
MAX_PATHS_CHECKED = 6  # of those, looked up in the file system
MAX_DEPTH = 4  # enough for a wrapped data set that holds a list of (path, label) pairs

# A thread that only queued for a core seems to have waited too, and its stack holds no path. From this many
# searches in vain, further ones are spaced out so that they take only a small share of the time.
MISSES_BEFORE_BACKOFF = 2
BACKOFF_TIME_SHARE = 0.003

_UNSEARCHED_PACKAGES = (OURS, "importlib")  # the paths in their frames are not those of data


class FileFinder:
    """Collects the paths that waiting code holds, and counts the files opened for one batch."""

    def __init__(self) -> None:
        self.paths: Counter[str] = Counter()  # resolved paths, and how many searches found each
        self.opens_per_batch: int | None = None  # None until counted
        self._searches = 0
        self._misses = 0
        self._next_search_at = 0.0
        self._has_counted_opens = False

    def look_at(self, leaf: FrameType | None) -> None:
        """Search the variables of a stack that has just waited, unless searches are used up or backing off."""
        if self._searches >= MAX_SEARCHES or perf_counter() < self._next_search_at:
            return
        cpu_before_s = thread_time()
        found_before = self.paths.total()
        self.look_in(_values_on_stack(leaf))
        if self.paths.total() != found_before:
            return
        self._misses += 1
        if self._misses >= MISSES_BEFORE_BACKOFF:
            cost_s = thread_time() - cpu_before_s
            self._next_search_at = perf_counter() + cost_s / BACKOFF_TIME_SHARE

    def look_in(self, values: list[Any]) -> None:
        """Add to `paths` the first existing file that these objects name, or else the first folder."""
        self._searches += 1
        candidates = _candidate_paths(values)
        for exists in (os.path.isfile, os.path.isdir):
            for path in candidates:
                if exists(path):
                    resolved = str(Path(path).resolve())
                    self.paths[resolved] += 1
                    return

    def count_opens(self) -> None:
        """Count this thread's calls to Python's `open`, until `stop_counting`.

        Counting slows the thread, so it is done only once. It never displaces another profile function.
        """
        if self._has_counted_opens or sys.getprofile() is not None:
            return
        self._has_counted_opens = True
        self.opens_per_batch = 0
        sys.setprofile(self._on_profile_event)

    def stop_counting(self) -> None:
        """End `count_opens`, if this thread is counting."""
        if sys.getprofile() == self._on_profile_event:
            sys.setprofile(None)

    def _on_profile_event(self, _frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function is io.open:
            self.opens_per_batch = (self.opens_per_batch or 0) + 1


def _values_on_stack(leaf: FrameType | None) -> list[Any]:
    """The variables of the frames from `leaf` up to the user's line or the DataLoader's `fetch`, innermost first."""
    values: list[Any] = []
    user = user_frame(leaf)
    for frame in stack(leaf):
        code = frame.f_code
        if code.co_name == "_worker_loop":  # from here on are a worker's queues, and the stack it was forked from
            break
        if package_of(code.co_filename) not in _UNSEARCHED_PACKAGES and not uses_own_snapshot(code):
            values.extend(local_variables(frame).values())
        if frame is user:
            named_globals = [frame.f_globals.get(name) for name in code.co_names]
            values.extend(named_globals)
            break
        if code.co_name == "fetch":
            break
    return values


def _candidate_paths(values: list[Any]) -> list[str]:
    """Distinct strings that may be paths: first the values that are paths themselves, then those nested in them."""
    found: list[str] = []
    with suppress(Exception):  # such as from a closed file; what was found before it still counts
        for depth in (0, MAX_DEPTH):
            for value in values:
                room = MAX_CANDIDATES - len(found)
                found.extend(islice(paths_in(value, depth), room))
    distinct = list(dict.fromkeys(found))
    return distinct[:MAX_PATHS_CHECKED]
