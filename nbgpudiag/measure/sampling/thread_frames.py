"""Reading the stacks of other threads safely.

Before Python 3.12, reading a frame can allocate, and so start a garbage collection. A finalizer may then let the other
thread run and leave the frame that is being read, which crashes the process. So the collector is paused for each read.

No bytecode of ours runs during the pause. But an audit hook, such as filelock's, can run and so let another thread in,
which may call `gc.enable` or `gc.disable`. The pause therefore leaves that switch alone, and sets the threshold to 0.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from itertools import chain, islice, starmap
from operator import itemgetter
from threading import get_ident
from types import FrameType
from typing import Any, cast

from nbgpudiag.runtime import user_code

_ONE_CALL: list[tuple[()]] = [()]


def current_frames() -> dict[int, FrameType]:
    """The innermost frame of each other thread. These frames may be walked."""
    frames: dict[int, FrameType] = without_collection(sys._current_frames)
    del frames[get_ident()]  # it would hold the other frames, and their tensors, in a cycle
    if sys.version_info >= (3, 12):
        return frames
    return {thread: cast(FrameType, _ThreadFrame(frame)) for thread, frame in frames.items()}


def without_collection(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function written in C with the collector paused, all within one instruction."""
    results: list[Any] = []  # of the calls below, so the first has the collector's thresholds
    thresholds_to_restore = filter(itemgetter(0), islice(results, 1))  # none, if it was paused already
    resuming = starmap(gc.set_threshold, thresholds_to_restore)
    calls = chain(
        starmap(gc.get_threshold, _ONE_CALL),
        starmap(gc.set_threshold, [(0,)]),
        starmap(function, [args]),
        resuming,
    )
    try:
        results.extend(calls)
        return results[2]
    finally:
        next(resuming, None)  # if the function raised
        results.clear()  # `calls` refers to the list, and the list may refer to this frame


class _ThreadFrame:
    """Stands in for a frame of another thread. It stays at the instruction at which it was found."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self._caller: _ThreadFrame | None = None
        self.f_code = frame.f_code
        self.f_lasti = frame.f_lasti
        self.f_lineno = frame.f_lineno
        self.f_globals = frame.f_globals
        self.f_builtins = frame.f_builtins

    @property
    def f_back(self) -> _ThreadFrame | None:
        if self._caller is None and (caller := without_collection(getattr, self._frame, "f_back")):
            self._caller = _ThreadFrame(caller)
        return self._caller

    @property
    def f_locals(self) -> Any:
        # Renewing a snapshot that the function or a debugger made may free a tensor, which releases the GIL.
        if self._frame.f_trace or user_code.uses_own_snapshot(self.f_code):
            return {}
        return without_collection(getattr, self._frame, "f_locals")
