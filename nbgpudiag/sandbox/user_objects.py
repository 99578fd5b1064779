"""Tells the user's own modules, which are copied, from installed libraries, which are imported."""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Iterator

from nbgpudiag.runtime import user_code


def is_users(module: object) -> bool:
    """Whether the module of this name is the notebook or a file of the user's."""
    if module == "__main__" or module not in sys.modules:
        return True
    members = getattr(sys.modules[str(module)], "__dict__", {})
    path = members.get("__file__")
    if not isinstance(path, str):
        path = _first_folder(members.get("__path__"))
    return path is not None and _is_users_module_file(path)


@functools.cache
def _is_users_module_file(path: str) -> bool:
    return os.path.isabs(path) and _is_users_file(path)  # noqa: PTH117


def _is_users_file(path: str) -> bool:
    return user_code.package_of(path) is None


def _first_folder(search_path: object) -> str | None:
    """A namespace package's folder. PyTorch's operator modules answer any attribute, `__path__` too."""
    if type(search_path) is list or type(search_path).__name__ == "_NamespacePath":
        return next((f"{folder}/" for folder in search_path), None)  # type: ignore[attr-defined]
    return None


def is_users_function(function: types.FunctionType) -> bool:
    """Judged by its globals, since `functools.wraps` gives a function another's `__module__`."""
    return is_users(function.__globals__.get("__name__", "__main__"))


def users_modules() -> dict[str, types.ModuleType]:
    """The user's imported modules by name, without the notebook."""
    imported = sys.modules.copy()
    return {name: module for name, module in imported.items() if name != "__main__" and is_users(name)}


def calling_modules() -> Iterator[str]:
    """The module of each frame on this thread's stack, innermost first."""
    for frame in user_code.stack(sys._getframe(1)):
        yield str(frame.f_globals.get("__name__"))


def called_by_library(packages: tuple[str, ...]) -> bool:
    """Whether one of these packages made the current call, with no code of the user's in between."""
    prefixes = tuple(f"{package}." for package in packages)
    for frame in user_code.stack(sys._getframe(1)):
        if f"{frame.f_globals.get('__name__')}.".startswith(prefixes):
            return True
        if _is_users_file(frame.f_code.co_filename):
            return False
    return False
