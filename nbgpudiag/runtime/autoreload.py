"""True line numbers for functions that IPython 9's `%autoreload` has replaced.

It compiles each alone, from `ast.unparse` and under its file's name, so its lines count from the top of that text.
"""

from __future__ import annotations

import ast
import linecache
from functools import lru_cache
from types import CodeType

EXTENSION = "IPython.extensions.deduperreload"
_IN_A_CLASS = "__autoreload_class__."
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


@lru_cache(maxsize=64)
def _functions(filename: str) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    linecache.checkcache(filename)
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]


@lru_cache(maxsize=1024)
def true_lines(code: CodeType) -> dict[int, int]:
    """The file's line for each of the code's; empty unless it was replaced."""
    path = getattr(code, "co_qualname", "")
    is_method, name = path.startswith(_IN_A_CLASS), path.removeprefix(_IN_A_CLASS).partition(".")[0]
    named = [node for node in _functions(code.co_filename) if node.name == name]
    spans = (range(node.lineno - len(node.decorator_list), (node.end_lineno or 0) + 1) for node in named)
    if not named or (not is_method and any(code.co_firstlineno in span for span in spans)):
        return {}

    def likeness(node: ast.AST) -> tuple[int, int]:
        words = {getattr(part, "id", None) or getattr(part, "attr", None) for part in ast.walk(node)}
        return len(words & {*code.co_names}), -len(words)

    function = max(named, key=likeness)  # several classes may have a method of this name
    pairs = zip(ast.walk(ast.parse(ast.unparse(function)).body[0]), ast.walk(function))
    return {copy.lineno + is_method: node.lineno for copy, node in pairs if isinstance(node, ast.stmt)}  # type: ignore[attr-defined]


def forget() -> None:
    _functions.cache_clear()
    true_lines.cache_clear()
