"""Ending the user's code with an exception that it cannot swallow.

`unwind` traces the frames that the exception has to pass. Their handlers, `finally` blocks and context managers run
as usual. If one of them then goes on with an ordinary line, or returns, the exception is raised again there.
"""

from __future__ import annotations

import dis
import sys
import threading
from types import FrameType
from typing import Any, NoReturn

from nbgpudiag.runtime.cleanup_code import find_cleanup

# These catch everything in order to report it or hand it on, and have state of their own to put right afterwards.
_UNTRACED_PACKAGES = (
    "nbgpudiag",
    "IPython",
    "ipykernel",
    "tornado",
    "asyncio",
    "concurrent",
    "contextlib",
    "importlib",
    "threading",
)


class Halt(BaseException):
    """Unwinds the user's code at a step's end. Not an `Exception`, so that most handlers let it pass."""


_unwindings: dict[int, _Unwinding] = {}  # by thread


def unwind(error: BaseException) -> NoReturn:
    """Raise `error`, and again whenever it is swallowed, until `settle` is called. A signal handler may call this."""
    thread = threading.get_ident()
    unwinding = _unwindings.get(thread)
    if unwinding is None:
        unwinding = _unwindings[thread] = _Unwinding(error)
    unwinding.error = error
    frame: FrameType | None = sys._getframe()
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _UNTRACED_PACKAGES:
            unwinding.trace(frame)
        frame = frame.f_back
    sys.settrace(unwinding.on_call)
    raise error


def settle() -> BaseException | None:
    """Stop raising, and put the earlier trace functions back. Returns what this thread was unwinding with, if any.

    A Recorder calls this when it exits. Other callers do so in the handler or `finally` block that ends the unwinding.
    """
    own = _unwindings.get(threading.get_ident())
    error = own.error if own else None
    while _unwindings:
        _unwindings.popitem()[1].release_frames()
    if own:
        own.release_thread()
    return error


class _Unwinding:
    """One thread's exception, and the trace functions that were there before it."""

    def __init__(self, error: BaseException) -> None:
        self.error: BaseException | None = error  # None once settled
        self._thread_tracer = sys.gettrace()
        self._frame_tracers: dict[FrameType, tuple[Any, bool]] = {}

    def trace(self, frame: FrameType) -> None:
        self._frame_tracers.setdefault(frame, (frame.f_trace, frame.f_trace_lines))
        frame.f_trace = _FrameTracer(self, frame, frame.f_lineno)
        frame.f_trace_lines = True

    def on_call(self, frame: FrameType, event: str, argument: Any) -> None:
        """New frames are called by clean-up, and are not traced. Only a thread itself can end its tracing."""
        if self.error is None:
            self.release_thread()

    def release_frames(self) -> None:
        self.error = None
        while self._frame_tracers:
            frame, (tracer, traces_lines) = self._frame_tracers.popitem()
            frame.f_trace = tracer
            frame.f_trace_lines = traces_lines

    def release_thread(self) -> None:
        sys.settrace(self._thread_tracer)


class _FrameTracer:
    """The trace function of a frame that was at `line` when the unwinding began."""

    def __init__(self, unwinding: _Unwinding, frame: FrameType, line: int | None) -> None:
        self._unwinding = unwinding
        self._frame = frame
        self._line = line

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        error = self._unwinding.error
        if error is None or sys.exc_info()[1] is error or not self._goes_on(event):
            return
        del self  # the traceback keeps this frame, which would put off `__del__`
        raise error

    def _goes_on(self, event: str) -> bool:
        frame = self._frame
        if event == "return":  # which is also the event of a yield, and of an error that leaves the frame
            return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")
        if event != "line":
            return False
        cleanup = find_cleanup(frame.f_code, self._line)
        return frame.f_lineno not in cleanup.lines and frame.f_lasti not in cleanup.offsets

    def __del__(self) -> None:
        """Python drops a trace function that raises, and ends the thread's tracing. This takes it up again."""
        if self._unwinding.error is not None and self._frame.f_trace is None:
            self._frame.f_trace = _FrameTracer(self._unwinding, self._frame, self._line)
            sys.settrace(self._unwinding.on_call)
