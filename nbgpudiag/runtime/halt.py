"""Ending the user's code with an exception that it cannot swallow.

`unwind` traces the frames that the exception has to pass. Their handlers, `finally` blocks and context managers run
as usual. If one of them then goes on with an ordinary line, or returns, the exception is raised again there.
"""

from __future__ import annotations

import dis
import sys
import threading
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from nbgpudiag.runtime.cleanup_code import find_cleanup

# These packages catch everything in order to report it or hand it on, and then have state of their own to restore.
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


_unwindings: dict[int, _Unwinding] = {}  # by thread identifier


def unwind(error: BaseException) -> NoReturn:
    """Raise `error`, and again whenever it is swallowed, until `settle` is called. A signal handler may call this."""
    thread = threading.get_ident()
    unwinding = _unwindings.get(thread)
    if unwinding is None:
        unwinding = _Unwinding(error)
        _unwindings[thread] = unwinding
    unwinding.error = error

    frame: FrameType | None = sys._getframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        package, _, _ = module.partition(".")
        if package not in _UNTRACED_PACKAGES:
            unwinding.trace(frame)
        frame = frame.f_back
    sys.settrace(unwinding.on_call)
    raise error


def settle() -> BaseException | None:
    """End every thread's unwinding, and restore the earlier trace functions. Returns this thread's exception, if any.

    A Recorder calls this when it exits. Other callers do so in the handler or `finally` block that ends the unwinding.
    """
    on_this_thread = _unwindings.get(threading.get_ident())
    error = on_this_thread.error if on_this_thread else None
    while _unwindings:
        _, unwinding = _unwindings.popitem()
        unwinding.restore_frame_tracing()
    if on_this_thread:
        on_this_thread.restore_thread_tracing()
    return error


class _FrameTracing(NamedTuple):
    """A frame's `f_trace` and `f_trace_lines`, as a debugger or coverage tool may have set them."""

    function: Any
    traces_lines: bool


class _Unwinding:
    """One thread's exception, and the trace functions that were there before it."""

    def __init__(self, error: BaseException) -> None:
        self.error: BaseException | None = error  # None once settled
        self._earlier_thread_tracer = sys.gettrace()
        self._earlier_frame_tracing: dict[FrameType, _FrameTracing] = {}

    def trace(self, frame: FrameType) -> None:
        """Raise the exception again in `frame` if that goes on with anything but clean-up."""
        earlier = _FrameTracing(frame.f_trace, frame.f_trace_lines)
        self._earlier_frame_tracing.setdefault(frame, earlier)
        frame.f_trace = _FrameTracer(self, frame, frame.f_lineno)
        frame.f_trace_lines = True

    def on_call(self, frame: FrameType, event: str, argument: Any) -> None:
        """The thread's trace function. New frames are called by clean-up, so it traces none of them."""
        if self.error is None:  # settled by another thread, which cannot end this thread's tracing
            self.restore_thread_tracing()

    def restore_frame_tracing(self) -> None:
        """Stop raising, and give each frame its earlier trace function. Any thread may call this."""
        self.error = None
        while self._earlier_frame_tracing:
            frame, earlier = self._earlier_frame_tracing.popitem()
            frame.f_trace = earlier.function
            frame.f_trace_lines = earlier.traces_lines

    def restore_thread_tracing(self) -> None:
        """Put back the thread's earlier trace function. Only the unwinding thread may call this."""
        sys.settrace(self._earlier_thread_tracer)


class _FrameTracer:
    """The trace function of a frame that was at `line` when the unwinding began."""

    def __init__(self, unwinding: _Unwinding, frame: FrameType, line: int | None) -> None:
        self._unwinding = unwinding
        self._frame = frame
        self._line = line

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        error = self._unwinding.error
        if error is None:
            return
        is_being_handled = sys.exc_info()[1] is error
        if is_being_handled or not self._continues_normally(event):
            return
        del self  # the traceback keeps this call's variables, which would delay `__del__`
        raise error

    def _continues_normally(self, event: str) -> bool:
        """Whether the frame is about to return, or to run a line that is not clean-up."""
        frame = self._frame
        if event == "return":  # which is also the event of a yield, and of an error that leaves the frame
            opcode = frame.f_code.co_code[frame.f_lasti]
            return dis.opname[opcode].startswith("RETURN_")
        if event != "line":
            return False
        cleanup = find_cleanup(frame.f_code, self._line)
        return frame.f_lineno not in cleanup.lines and frame.f_lasti not in cleanup.offsets

    def __del__(self) -> None:
        """Resume tracing. Python drops a trace function that raises, and also ends the thread's tracing."""
        if self._unwinding.error is not None and self._frame.f_trace is None:
            self._frame.f_trace = _FrameTracer(self._unwinding, self._frame, self._line)
            sys.settrace(self._unwinding.on_call)
