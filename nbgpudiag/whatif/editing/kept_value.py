"""What a statement adds to a container or to a running total."""

from __future__ import annotations

import ast
from typing import NamedTuple

from nbgpudiag.whatif.editing.document import called_name

_ADDING = ("append", "appendleft", "extend", "add", "update", "setdefault")
_JOINING = ("cat", "concat", "concatenate", "vstack", "hstack")


class KeptValue(NamedTuple):
    """The `value` that a statement adds, and the container or total that is its `holder`."""

    holder: ast.expr
    value: ast.expr
    is_sum: bool = False  # a sum grows in memory only by its autograd graph


def kept_by(statement: ast.stmt) -> KeptValue | None:
    """Return None for a statement that has none of the usual forms."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(holder, method), [*_, value])) if method in _ADDING:
            return None if isinstance(value, ast.Starred) else KeptValue(holder, value)
        case ast.AugAssign(holder, ast.Add(), ast.List([value])):
            return KeptValue(holder, value)
        case ast.AugAssign(holder, ast.Add(), value):
            return KeptValue(holder, value, is_sum=not isinstance(value, ast.List | ast.ListComp | ast.Tuple))
        case ast.Assign([holder], ast.BinOp(left, ast.Add(), value)) if (
            ast.unparse(holder) in ast.unparse(left).split()
        ):
            return KeptValue(holder, value, is_sum=not isinstance(value, ast.List))
        case ast.Assign([ast.Subscript(holder)], value):
            return KeptValue(holder, value)
        case ast.Assign([holder], ast.Call() as value) if called_name(value) in _JOINING:
            return KeptValue(holder, value)
    return None
