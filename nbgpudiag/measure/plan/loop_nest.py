"""The user's loops around a backward pass, as their source shows them."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from nbgpudiag.runtime import source_copy

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


class Loop(NamedTuple):
    """A loop around a line."""

    line: int
    items: ast.expr | None  # what it iterates over; None for `while`
    variables: frozenset[str]  # that it assigns
    may_leave: bool  # it has a `break` or a `return`


class Condition(NamedTuple):
    """An `if` around a line, with no `else` that might do the same in another way."""

    line: int


@lru_cache(maxsize=64)
def around(code: CodeType, line: int) -> tuple[Loop | Condition, ...]:
    """Return the loops and conditions of this function that hold the line, the outermost first."""
    try:
        tree = source_copy.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # the file has been edited since it was imported
        return ()
    found: list[Loop | Condition] = []
    for node in _nodes_around(tree, line):
        if isinstance(node, _FUNCTIONS):
            found.clear()
        elif isinstance(node, _LOOPS):
            found.append(_describe(node))
        elif isinstance(node, ast.If) and not node.orelse:
            found.append(Condition(node.lineno))
    return tuple(found)


def _nodes_around(parent: ast.AST, line: int) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(parent):
        if getattr(child, "lineno", line + 1) <= line <= getattr(child, "end_lineno", 0):
            yield child
            yield from _nodes_around(child, line)
            return


def _describe(loop: ast.For | ast.AsyncFor | ast.While) -> Loop:
    may_leave = any(_exits(loop, in_inner_loop=False))
    if isinstance(loop, ast.While):
        return Loop(loop.lineno, None, frozenset(), may_leave)
    return Loop(loop.lineno, loop.iter, names_in(loop.target), may_leave)


def _exits(node: ast.AST, *, in_inner_loop: bool) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) or (isinstance(child, ast.Break) and not in_inner_loop):
            yield child
        elif not isinstance(child, _FUNCTIONS):
            yield from _exits(child, in_inner_loop=in_inner_loop or isinstance(child, _LOOPS))


def names_in(expression: ast.expr) -> frozenset[str]:
    return frozenset(node.id for node in ast.walk(expression) if isinstance(node, ast.Name))
