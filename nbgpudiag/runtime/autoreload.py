"""True line numbers for functions that IPython 9's `%autoreload` has replaced.

The extension compiles each changed function alone, from the text that `ast.unparse` gives, under its file's name.
The new code's lines therefore count from the top of that text, and not from the top of the file.
"""

from __future__ import annotations

import ast
import linecache
from functools import lru_cache
from types import CodeType

from nbgpudiag.runtime import source_copy

EXTENSION = "IPython.extensions.deduperreload"  # the module that replaces functions
_WRAPPER_CLASS_PREFIX = "__autoreload_class__."  # a method is compiled in this class, whose header takes one line

_Definition = ast.FunctionDef | ast.AsyncFunctionDef


@lru_cache(maxsize=1024)
def true_lines(code: CodeType) -> dict[int, int]:
    """Map the code's line numbers to those of its file. Empty unless `%autoreload` compiled the code."""
    qualified_name = getattr(code, "co_qualname", "")  # missing in Python 3.10, where IPython 9 does not run
    is_replaced_method = qualified_name.startswith(_WRAPPER_CLASS_PREFIX)
    name, _, _ = qualified_name.removeprefix(_WRAPPER_CLASS_PREFIX).partition(".")

    candidates = [node for node in _definitions(code.co_filename) if node.name == name]
    if not candidates:
        return {}
    is_in_place = any(code.co_firstlineno in _line_range(node) for node in candidates)
    if is_in_place and not is_replaced_method:
        return {}

    # Several classes may have a method of this name.
    definition = max(candidates, key=lambda node: _similarity(node, code))
    header_lines = 1 if is_replaced_method else 0
    return _line_map(definition, header_lines)


def forget() -> None:
    """Drop what was read from files, which may have been edited."""
    _definitions.cache_clear()
    true_lines.cache_clear()


@lru_cache(maxsize=64)
def _definitions(filename: str) -> list[_Definition]:
    """All function definitions in a file, at any depth. Empty if the file cannot be parsed."""
    linecache.checkcache(filename)
    source = "".join(linecache.getlines(filename))
    try:
        tree = source_copy.parse(source)
    except (SyntaxError, ValueError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, _Definition)]


def _line_range(definition: _Definition) -> range:
    """The lines of a definition, allowing one for each decorator."""
    first = definition.lineno - len(definition.decorator_list)
    last = definition.end_lineno or 0
    return range(first, last + 1)


def _similarity(definition: _Definition, code: CodeType) -> tuple[int, int]:
    """A sort key: most names in common with the code, and then fewest names in all."""
    names = set()
    for node in ast.walk(definition):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
    shared = names.intersection(code.co_names)
    return len(shared), -len(names)


def _line_map(definition: _Definition, header_lines: int) -> dict[int, int]:
    """Map each statement's line in the unparsed text, below `header_lines` others, to its line in the file."""
    reparsed = ast.parse(ast.unparse(definition)).body[0]
    lines = {}
    for copy, original in zip(ast.walk(reparsed), ast.walk(definition)):
        if isinstance(copy, ast.stmt) and isinstance(original, ast.stmt):
            lines[header_lines + copy.lineno] = original.lineno
    return lines
