"""Parsing or compiling a copy of the user's source, without repeating the warnings that Python gave for the original.

Such a warning is for an escape like `"\\d"`, or for `x is 1`.
"""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any

_FILENAME = "<nbgpudiag's copy>"
_IGNORE_COPY = ("ignore", None, Warning, re.compile(_FILENAME), 0)  # an entry of `warnings.filters`


def parse(source: str) -> ast.Module:
    """Return the syntax tree. Raises as `ast.parse` does."""
    with _ignoring_warnings():
        return ast.parse(source, _FILENAME)


def compile_module(source: str) -> CodeType:
    """Return the code of a cell or a file, to read and not to run. Raises as `compile` does."""
    with _ignoring_warnings():
        code: CodeType = compile(source, _FILENAME, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        return code


@contextmanager
def _ignoring_warnings() -> Iterator[None]:
    """Ignore the copy's warnings. After `catch_warnings`, Python would show again each one that it shows only once."""
    filters: Any = warnings.filters
    try:
        filters.insert(0, _IGNORE_COPY)
        yield
    finally:
        with suppress(ValueError):  # another thread may have reset the filters
            filters.remove(_IGNORE_COPY)
