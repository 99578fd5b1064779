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
_SCRIPT_RUNNERS = ("safe_execfile", "safe_run_module")  # where IPython catches the errors of `%run` and `%run -m`

_pending_error: BaseException | None = None  # the error that IPython is about to show


class ScriptErrors:
    """Watches what `%run` catches, while a cell is measured. It shows every exception, and the cell goes on.

    A script's error is kept, so that the run does not count as finished. The `Halt` with which we end a cell early is
    no error, and is not shown.
    """

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._patches = Patches()
        self._first: BaseException | None = None

    def __enter__(self) -> None:
        original = self._shell.showtraceback

        def showtraceback(*args: Any, **kwargs: Any) -> None:
            _, error, traceback = sys.exc_info()
            if isinstance(error, Halt):
                return
            if self._first is None and traceback and traceback.tb_frame.f_code.co_name in _SCRIPT_RUNNERS:
                self._first = error
            original(*args, **kwargs)

        self._patches.set(self._shell, "showtraceback", showtraceback)

    def __exit__(self, *_: object) -> None:
        self._patches.undo()

    def take(self) -> BaseException | None:
        """Return the first error that ended a script, and let go of it: its frames may hold tensors."""
        error, self._first = self._first, None
        return error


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
    original_handler = shell.CustomTB

    def showtraceback(exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        _, error, _ = sys.exc_info()
        if exc_tuple is None and error is not None and error is _pending_error:
            traceback = _trim_traceback(error)
            BaseException.with_traceback(error, traceback)  # its class may forbid assignment
            exc_tuple = (type(error), error, traceback)
            if traceback is None:  # or before Python 3.11, IPython shows the frames that compiled the body
                kwargs["running_compiled_code"] = False
        original(exc_tuple, *args, **kwargs)

    def handle_custom(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> Any:
        """For the errors that `set_custom_exc` has claimed, as Colab does with every ImportError."""
        if error is _pending_error:
            traceback = _trim_traceback(error)
        return original_handler(kind, error, traceback)

    def undo() -> None:
        global _pending_error
        _pending_error = None  # its frames may hold tensors
        patches.undo()
        shell.events.unregister("post_execute", undo)

    shell.events.register("post_execute", undo)
    patches.set(shell, "CustomTB", handle_custom)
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
