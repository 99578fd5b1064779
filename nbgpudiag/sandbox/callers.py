"""Which modules made the current call. What counts as the user's code is defined in `runtime/user_code.py`."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from nbgpudiag.runtime.user_code import is_users_file, stack


def calling_modules() -> Iterator[str]:
    """Yield the module name of each frame on this thread's stack, innermost first."""
    for frame in stack(sys._getframe(1)):
        yield str(frame.f_globals.get("__name__"))


def called_by_library(packages: tuple[str, ...]) -> bool:
    """Whether one of these packages made the current call, with no code of the user's in between."""
    prefixes = tuple(f"{package}." for package in packages)
    for frame in stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__")
        if f"{module}.".startswith(prefixes):
            return True
        if is_users_file(frame.f_code.co_filename):
            return False
    return False
