"""Which threads belong to a rerun, and how code inside it is made to stop."""

from __future__ import annotations

import functools
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import wrapt

from nbgpudiag.runtime import halt, user_code
from nbgpudiag.sandbox.exceptions import Refused

_thread = threading.local()


class RerunAborted(BaseException):
    """Unwinds a rerun that was refused, past the user's `except Exception`."""


class Scope:
    """The thread that makes it and all that start from there, forked children included."""

    current: Scope | None = None

    def __init__(self, folder: Path, redirected: Callable[[Any], Any], is_owner: bool) -> None:
        """`redirected` gives a function's contained form. A process that the rerun has started is not the owner."""
        self.redirected = redirected
        # Files, so that what happens in a worker arrives even if the error is caught there.
        self._refusal_file = folder / "refusal"
        self._blocked_file = folder / "blocked"
        self._owner = (os.getpid(), threading.get_ident()) if is_owner else None
        # Threads that Python did not start are autograd's, and run the hooks of whoever calls `backward`.
        self.outsiders = {thread for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
        self.outsiders.discard(threading.current_thread())
        self.is_running = False  # whether the cell's own code is running, and so can be unwound
        _thread.outside = False

    def take_refusal(self) -> Refused | None:
        """The first refusal since the last call."""
        return _take_error(self._refusal_file)

    def take_blocked(self) -> Refused | None:
        """Likewise, the first thing that was blocked in the background."""
        return _take_error(self._blocked_file)

    def on_owning_thread(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    def owners_frame(self) -> FrameType | None:
        """Return the current frame of the thread that runs the cell, or None in a process that is not the owner."""
        if self._owner is None:
            return None
        _, thread_id = self._owner
        return sys._current_frames().get(thread_id)

    def refuse(self, error: Refused) -> NoReturn:
        """End the rerun without a result, even if the cell catches the error."""
        _store_error(self._refusal_file, error)
        if self.on_owning_thread() and self.is_running:
            halt.unwind(RerunAborted(str(error)))
        raise error

    def block(self, error: Refused) -> NoReturn:
        """Like `refuse`, but a library's background thread only gets the error, and the rerun may go on."""
        if self.on_owning_thread():
            self.refuse(error)
        _store_error(self._blocked_file, error)
        raise error


def _store_error(file: Path, error: Refused) -> None:
    """Store an error for the owner to take, unless an earlier one is waiting."""
    with outside():
        if not file.exists():
            draft = file.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
            draft.write_bytes(pickle.dumps(error))
            draft.replace(file)


def _take_error(file: Path) -> Refused | None:
    with outside():
        if not file.exists():
            return None
        error: Refused = pickle.loads(file.read_bytes())
        file.unlink()
        return error


def inside() -> bool:
    """Whether the calling code is a rerun's."""
    scope = Scope.current
    if scope is None or getattr(_thread, "outside", False):
        return False
    return not scope.outsiders or threading.current_thread() not in scope.outsiders


@contextmanager
def outside(is_outside: bool = True) -> Iterator[None]:
    """For our own work on a rerun's thread."""
    before = getattr(_thread, "outside", False)
    _thread.outside = is_outside
    try:
        yield
    finally:
        _thread.outside = before


def call_outside(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """As `with outside()`, and quicker: this runs for each file that a data set opens."""
    before = getattr(_thread, "outside", False)
    _thread.outside = True
    try:
        return function(*args, **kwargs)
    finally:
        _thread.outside = before


def refuse(reason: str | Refused) -> NoReturn:
    """End the rerun without a result."""
    error = Refused(reason) if isinstance(reason, str) else reason
    if Scope.current:
        Scope.current.refuse(error)
    raise error


def users_line() -> str:
    """The user's line that is running, as "Cell 4, line 7". For a library's thread it is the cell's own thread's."""
    frames: list[FrameType | None] = [sys._getframe()]
    if Scope.current:
        frames.append(Scope.current.owners_frame())
    for frame in frames:
        if location := call_outside(user_code.locate, frame):
            return str(location)
    return "The cell"


def divert(original: Callable[..., Any], instead: Callable[..., Any]) -> Callable[..., Any]:
    """`instead` for the rerun, and `original` for everyone else, also if someone keeps the result for later."""
    scope = Scope.current

    @functools.wraps(original, updated=())
    def diverted(*args: Any, **kwargs: Any) -> Any:
        current = Scope.current
        if current is None or not inside():
            return original(*args, **kwargs)
        if current is scope:
            return instead(*args, **kwargs)
        return current.redirected(original)(*args, **kwargs)  # a module that an earlier rerun imported has kept it

    if isinstance(original, type):  # it must still serve for `isinstance`, and as a base class
        return wrapt.FunctionWrapper(original, lambda _, __, args, kwargs: diverted(*args, **kwargs))
    vars(diverted)["diverted_from"] = original
    return diverted
