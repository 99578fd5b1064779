"""Telling the user's own code from libraries', and naming its lines."""

from __future__ import annotations

import builtins
import inspect
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any

from nbgpudiag.record.model import Location
from nbgpudiag.runtime import autoreload, passive

Line = tuple[str, int]  # a compiled file name and a line number: cheap to take, and named later
OURS = "nbgpudiag"
_PACKAGE = Path(__file__).parents[1].as_posix() + "/"
_STANDARD = Path(sysconfig.get_path("stdlib")).as_posix() + "/"
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/.]+)")
_cells: dict[str, str] = {}
_files_checked: set[str] = set()


def name_cell(filename: str, label: str) -> None:
    """Call the code compiled under `filename` by its name in the notebook."""
    if _cells.get(filename) != label:
        _cells[filename] = label
        location.cache_clear()
        package_of.cache_clear()


@lru_cache(maxsize=4096)
def package_of(filename: str) -> str | None:
    """The library that a file belongs to, or None for the user's own code."""
    path = filename.replace("\\", "/")
    if filename in _cells or path.startswith(("<ipython-input", "<stdin>", "<python-input")):
        return None
    if path.startswith(_PACKAGE):
        return OURS
    if installed := _INSTALLED.match(path):
        return installed[1]
    if path.startswith(_STANDARD):
        return re.split("[/.]", path.removeprefix(_STANDARD))[0]
    if path.startswith("<frozen "):
        return re.split("[.>]", path.removeprefix("<frozen "))[0]
    if "/torchinductor_" in path or path.startswith("<eval_with_key"):
        return "torch"
    # Generated code has no source, and Cython's frames have relative names such as "h5py/_objects.pyx".
    return "python" if path.startswith("<") or path.endswith((".pyx", ".pxi")) else None


def is_users_class(kind: type) -> bool:
    if kind.__module__ == "builtins":
        return False
    filename = passive.attributes(sys.modules.get(kind.__module__)).get("__file__")
    return not isinstance(filename, str) or package_of(filename) is None


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame` and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def local_variables(frame: FrameType) -> dict[str, Any]:
    """A function's variables. Before Python 3.13 a look leaves a copy in the frame, which keeps tensors alive."""
    held = frame.f_locals
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    found = dict(held)
    if type(held) is dict and sys.getrefcount(held) <= 3 and not (sys.gettrace() or sys.getprofile()):
        code = frame.f_code  # nobody else has the copy from locals(), and no debugger writes it back
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:
            held.pop(name, None)
    return found


def user_frames(frame: FrameType | None) -> list[FrameType]:
    return [frame for frame in stack(frame) if package_of(frame.f_code.co_filename) is None]


def variables_in_use(frame: FrameType | None) -> dict[str, Any]:
    """The locals of the user's functions on this stack, and the globals that they name."""
    variables: dict[str, Any] = {}
    for user in reversed(user_frames(frame)):
        variables |= {name: user.f_globals[name] for name in user.f_code.co_names if name in user.f_globals}
        variables |= local_variables(user)
    return variables


def forget_sources() -> None:
    """Files may have been edited since the last run."""
    _files_checked.clear()
    autoreload.forget()
    location.cache_clear()


def user_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and package_of(frame.f_code.co_filename) is not None:
        frame = frame.f_back
    return frame


def user_line(frame: FrameType | None) -> Line | None:
    if (frame := user_frame(frame)) is None:
        return None
    code, number = frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno
    if autoreload.EXTENSION in sys.modules and code.co_filename not in _cells:
        number = autoreload.true_lines(code).get(number, number)
    return code.co_filename, number


def locate(frame: FrameType | None) -> Location | None:
    """The innermost line of the user's own code."""
    return location(user_line(frame))


@lru_cache(maxsize=4096)
def location(line: Line | None) -> Location | None:
    if line is None:
        return None
    if line[0] not in _files_checked:
        _files_checked.add(line[0])
        linecache.checkcache(line[0])
    return Location(_label(line[0]), line[1], linecache.getline(*line).strip())


def _label(filename: str) -> str:
    if filename not in _cells and hasattr(builtins, "get_ipython"):  # profile() in a notebook, without the magic
        named = builtins.get_ipython().compile.format_code_name(filename)
        if named and (number := re.search(r"\d+", named[1])):
            return f"Cell {number[0]}"
    return _cells.get(filename, filename)


def search(pattern: str, filenames: list[str]) -> Location | None:
    """The first line that matches, in these files or else in the notebook's cells, latest first."""
    for filename in [*filenames, *reversed(_cells)]:
        for number, text in enumerate(linecache.getlines(filename), 1):
            if re.search(pattern, text.partition("#")[0]) and ".run_cell_magic(" not in text:
                return location((filename, number))
    return None
