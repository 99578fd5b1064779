"""Making IPython show a profiled cell's errors as it would show a plain cell's."""

from __future__ import annotations

import sys
from pathlib import Path
from types import TracebackType
from typing import Any

from IPython.core.error import UsageError

from nbgpudiag.notebook.cell import is_profiled_body
from nbgpudiag.runtime.halt import Halt
from nbgpudiag.runtime.patches import Patches

_PACKAGE_FOLDER = Path(__file__).parents[1]

_pending_error: BaseException | None = None  # the error that IPython is about to show


def hiding_halt(shell: Any) -> Patches:
    """Keep IPython from showing a `Halt`, until the returned patches are undone.

    `%run` catches every exception and shows it, and that includes the `Halt` with which we end a cell early.
    """
    original = shell.showtraceback

    def showtraceback(*args: Any, **kwargs: Any) -> None:
        _, error, _ = sys.exc_info()
        if not isinstance(error, Halt):
            original(*args, **kwargs)

    patches = Patches()
    patches.set(shell, "showtraceback", showtraceback)
    return patches


def show_as_plain(shell: Any, error: BaseException) -> None:
    """When IPython shows this error, leave out the magic's call and our own frames."""
    global _pending_error
    if isinstance(error, UsageError):  # it is shown without frames, and may come from a magic nested in a profiled cell
        return
    if _pending_error is None:
        _trim_tracebacks_until_cell_ends(shell)
    _pending_error = error


def _trim_tracebacks_until_cell_ends(shell: Any) -> None:
    patches = Patches()
    original = shell.showtraceback

    def showtraceback(exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        _, error, _ = sys.exc_info()
        if exc_tuple is None and error is not None and error is _pending_error:
            traceback = _trim_traceback(error)
            BaseException.with_traceback(error, traceback)  # its class may forbid assignment
            exc_tuple = (type(error), error, traceback)
            if traceback is None:  # or before Python 3.11, IPython shows the frames that compiled the body
                kwargs["running_compiled_code"] = False
        original(exc_tuple, *args, **kwargs)

    def undo() -> None:
        global _pending_error
        _pending_error = None  # its frames may hold tensors
        patches.undo()
        shell.events.unregister("post_execute", undo)

    shell.events.register("post_execute", undo)
    patches.set(shell, "showtraceback", showtraceback)


def _trim_traceback(error: BaseException) -> TracebackType | None:
    """Keep IPython's own first frame, which it skips, and the frames from the cell's body on that are not ours."""
    entries = _list_entries(error.__traceback__)
    body_index = _find_body(entries)
    if body_index is None:
        if isinstance(error, SyntaxError):  # the body did not compile
            return None
        return error.__traceback__  # the fault is ours, and a bug report needs the frames

    candidates = [entries[0], *entries[body_index:]]
    trimmed = None
    for entry in reversed(candidates):
        if _PACKAGE_FOLDER not in Path(_filename(entry)).parents:
            trimmed = TracebackType(trimmed, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trimmed


def _list_entries(traceback: TracebackType | None) -> list[TracebackType]:
    entries = []
    while traceback:
        entries.append(traceback)
        traceback = traceback.tb_next
    return entries


def _find_body(entries: list[TracebackType]) -> int | None:
    for index, entry in enumerate(entries):
        if is_profiled_body(_filename(entry)):
            return index
    return None


def _filename(entry: TracebackType) -> str:
    return entry.tb_frame.f_code.co_filename
