"""The user's own code: telling it from libraries, finding it on a stack, and naming its lines.

`package_of` is the one definition of the user's code: a notebook cell, or a file that is not installed, generated
or part of the standard library. The questions about modules, classes, functions and frames each find a file name,
and ask it.
"""

from __future__ import annotations

import builtins
import dis
import inspect
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from nbgpudiag.record.model import Location
from nbgpudiag.runtime import autoreload, passive
from nbgpudiag.runtime.shell_cells import cell_numbers

# A compiled file name and a line number. A plain tuple, since probes make one at every step; `location` names it later.
Line = tuple[str, int]

OURS = "nbgpudiag"  # what `package_of` calls this package

_OUR_FOLDER = Path(__file__).parents[1].as_posix() + "/"
_STDLIB_FOLDER = Path(sysconfig.get_path("stdlib")).as_posix() + "/"
_INSTALLED_PACKAGE = re.compile(r".*/(?:site|dist)-packages/([^/.]+)")
_INTERACTIVE_PREFIXES = ("<ipython-input", "<stdin>", "<python-input")
_FROZEN_PREFIX = "<frozen "
_CYTHON_SUFFIXES = (".pyx", ".pxi")
_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".html")  # Jinja compiles a template under its file's name
# Inductor names its files by a hash, wherever its cache is. The others are the names that torch.fx gives.
_GENERATED_BY_TORCH = re.compile(r"/torchinductor_|/c[a-z2-7]{51}\.py$|^<eval_with_key|^fx_generated_")
_TEMPORARY_MODULE = re.compile(r"([^/]+)_[a-z0-9_]{8}\.py$")  # a module's name, and `tempfile`'s random letters

# The references to a frame's `f_locals` when only we hold it: the frame's, our variable, and `getrefcount`'s argument.
_UNSHARED_LOCALS_REFCOUNT = 3

_cell_labels: dict[str, str] = {}  # by compiled file name, oldest first
_checked_files: set[str] = set()  # compared with `linecache`'s copy since the last `forget_sources`


# Whose code is it?


@lru_cache(maxsize=4096)
def package_of(filename: str) -> str | None:
    """The top-level package that a file belongs to, or None for the user's own code.

    Code whose package cannot be told from its file name belongs to "python".
    """
    path = filename.replace("\\", "/")
    if filename in _cell_labels or path.startswith(_INTERACTIVE_PREFIXES):
        return None
    if path.startswith(_OUR_FOLDER):
        return OURS
    if installed := _INSTALLED_PACKAGE.match(path):
        return installed[1]
    if path.startswith(_STDLIB_FOLDER):
        return re.split("[/.]", path.removeprefix(_STDLIB_FOLDER))[0]
    if path.startswith(_FROZEN_PREFIX):
        return re.split("[.>]", path.removeprefix(_FROZEN_PREFIX))[0]
    if _GENERATED_BY_TORCH.search(path):
        return "torch"
    if module := _generated_module(filename):
        package = module.partition(".")[0]
        return "python" if is_users_module(package) else package
    # Generated code has no source, and Cython's frames have relative names such as "h5py/_objects.pyx".
    if path.startswith("<") or path.endswith((*_CYTHON_SUFFIXES, *_TEMPLATE_SUFFIXES)):
        return "python"
    return None


def _generated_module(filename: str) -> str | None:
    """The name of the module that was written to this temporary file and loaded from it, as PyTorch Geometric does.

    A module that the user imports is named after its file, so it is never taken for one, wherever it lies.
    """
    named = _TEMPORARY_MODULE.search(filename.replace("\\", "/"))
    if named and passive.attributes(sys.modules.get(named[1])).get("__file__") == filename:
        return named[1]
    return None


def is_users_file(filename: str) -> bool:
    """Whether the code compiled under this file name is the user's."""
    return package_of(filename) is None


def is_our_file(filename: str, *paths: str) -> bool:
    """Whether this is one of these files of this package, or in one of these folders, such as "notebook/"."""
    return filename.replace("\\", "/").startswith(tuple(_OUR_FOLDER + path for path in paths))


def is_users_module(name: object) -> bool:
    """Whether the module of this name is the notebook or a file of the user's.

    A name that is not in `sys.modules` is the user's, since no library can be found under it.
    An imported module without a file or folder, such as a built-in one, is not.
    """
    if name == "__main__" or name not in sys.modules:
        return True
    members = getattr(sys.modules[str(name)], "__dict__", {})
    path = members.get("__file__")
    if not isinstance(path, str):
        path = _namespace_package_folder(members.get("__path__"))
    return path is not None and _is_users_module_path(path)


@cache  # unbounded, since a process may have more modules than `package_of` remembers
def _is_users_module_path(path: str) -> bool:
    """A relative path is a placeholder, such as the "_ops.py" of `torch.ops`.

    A generated module counts, since like the user's own it cannot be imported by its name elsewhere.
    """
    return os.path.isabs(path) and bool(_generated_module(path) or is_users_file(path))  # noqa: PTH117


def _namespace_package_folder(search_path: Any) -> str | None:
    """The first folder of a module's `__path__`, or None."""
    # PyTorch's operator modules answer any attribute, `__path__` too, so its type is checked.
    kind = type(search_path)
    if kind is list or kind.__name__ == "_NamespacePath":
        for folder in search_path:
            return f"{folder}/"
    return None


def users_modules() -> dict[str, ModuleType]:
    """The user's imported modules by name, without the notebook."""
    imported = sys.modules.copy()
    imported.pop("__main__", None)
    return {name: module for name, module in imported.items() if is_users_module(name)}


def is_users_function(function: FunctionType) -> bool:
    """Whether a function was defined in a module of the user's."""
    # Judged by its globals, since `functools.wraps` gives a function another's `__module__`.
    return is_users_module(function.__globals__.get("__name__", "__main__"))


def is_users_class(kind: type) -> bool:
    """Whether a class may be the user's, so that measuring must not call its methods.

    Unlike `is_users_module`, this says yes for a module without a file, which the user may have made at run time.
    """
    if kind.__module__ == "builtins":
        return False
    module = sys.modules.get(kind.__module__)
    filename = passive.attributes(module).get("__file__")
    return not isinstance(filename, str) or package_of(filename) is None


# Frames and their variables. Probes and stack samples call these, so they ask `package_of` directly.


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame on this stack that runs the user's code, or None."""
    while frame is not None and package_of(frame.f_code.co_filename) is not None:
        frame = frame.f_back
    return frame


def user_frames(frame: FrameType | None) -> list[FrameType]:
    """All frames on this stack that run the user's code, innermost first."""
    return [caller for caller in stack(frame) if package_of(caller.f_code.co_filename) is None]


def user_line(frame: FrameType | None) -> Line | None:
    """The innermost line of the user's code on this stack, or None."""
    frame = user_frame(frame)
    if frame is None:
        return None
    code = frame.f_code
    number = frame.f_lineno or code.co_firstlineno
    if autoreload.EXTENSION in sys.modules and code.co_filename not in _cell_labels:
        number = autoreload.true_lines(code).get(number, number)
    return code.co_filename, number


def local_variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a function's variables. Empty for the frame of a module or a class body.

    Before Python 3.13, reading `f_locals` leaves a snapshot in the frame, which would keep tensors alive.
    The snapshot is emptied, unless the function holds it from `locals()` or a debugger would write it back.
    """
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    is_unshared = type(snapshot) is dict and sys.getrefcount(snapshot) <= _UNSHARED_LOCALS_REFCOUNT
    if is_unshared and not sys.gettrace() and not sys.getprofile():
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:
            snapshot.pop(name, None)
    return variables


def uses_own_snapshot(code: CodeType) -> bool:
    """Whether a function may be working with the snapshot that `local_variables` renews, as in `for name in vars()`."""
    if sys.version_info >= (3, 13):
        return False
    names = code.co_names
    return "locals" in names or "exec" in names or ("vars" in names and calls_bare_vars(code))


@lru_cache(maxsize=256)
def calls_bare_vars(code: CodeType) -> bool:
    """Whether the code, or any nested in it, calls `vars()` with no argument, which gives it all of its variables."""
    instructions = (each for each in dis.get_instructions(code) if each.opname != "PUSH_NULL")
    if any(load.argval == "vars" and "CALL" in call.opname for load, call in pairwise(instructions)):
        return True
    return any(calls_bare_vars(constant) for constant in code.co_consts if isinstance(constant, CodeType))


def variables_in_use(frame: FrameType | None) -> dict[str, Any]:
    """The locals of the user's functions on this stack, and the globals that they name. The innermost name wins."""
    variables: dict[str, Any] = {}
    for user in reversed(user_frames(frame)):
        for name in user.f_code.co_names:
            if name in user.f_globals:
                variables[name] = user.f_globals[name]
        variables.update(local_variables(user))
    return variables


# Lines, as a report names them.


def name_cell(filename: str, label: str) -> None:
    """Register the code compiled under `filename` as a notebook cell, which reports call `label`."""
    if _cell_labels.get(filename) != label:
        _cell_labels[filename] = label
        location.cache_clear()
        package_of.cache_clear()


def forget_sources() -> None:
    """Drop all cached source text, since files may have been edited since the last run."""
    _checked_files.clear()
    autoreload.forget()
    location.cache_clear()


def locate(frame: FrameType | None) -> Location | None:
    """The location of the innermost line of the user's code on this stack, or None."""
    return location(user_line(frame))


def raised_at(error: BaseException) -> Location | None:
    """The innermost line of the user's in an error's traceback."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        filename = frame.f_code.co_filename
        if number and package_of(filename) is None:
            return location((filename, number))
    return None


@lru_cache(maxsize=4096)
def location(line: Line | None) -> Location | None:
    """A line with its cell's label or file's name, and its source text. None for None."""
    if line is None:
        return None
    filename, number = line
    if filename not in _checked_files:
        _checked_files.add(filename)
        linecache.checkcache(filename)
    source = linecache.getline(filename, number).strip()
    return Location(_label(filename), number, source)


def _label(filename: str) -> str:
    """A cell's label, such as "Cell 7", or else the file name."""
    if filename in _cell_labels:
        return _cell_labels[filename]
    if not hasattr(builtins, "get_ipython"):
        return filename
    # A cell that calls profile(), without the magic, is known only to IPython.
    number = cell_numbers(builtins.get_ipython()).get(filename)
    return filename if number is None else f"Cell {number}"


def search(pattern: str, filenames: list[str]) -> Location | None:
    """The first line whose code matches a regular expression, in these files or else in the cells, latest first."""
    return location(search_line(pattern, filenames))


def search_line(pattern: str, filenames: list[str], *, last: bool = False) -> Line | None:
    """As `search`, but with the name under which the file was compiled. `last` searches each file from its end."""
    for filename in [*filenames, *reversed(_cell_labels)]:
        lines = list(enumerate(linecache.getlines(filename), 1))
        for number, text in reversed(lines) if last else lines:
            if ".run_cell_magic(" in text:  # IPython's translation of a magic, which quotes the whole cell
                continue
            without_comment, _, _ = text.partition("#")
            if re.search(pattern, without_comment):
                return filename, number
    return None
