"""The intervals that a what-if alters, as in `if step % every == 0` or `save_steps=500`.

A chore that comes once in so many steps is timed fairly only over whole intervals.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nbgpudiag import frameworks
from nbgpudiag.frameworks.parts import stored
from nbgpudiag.sandbox.state.cell_start import CellStart
from nbgpudiag.whatif import changes
from nbgpudiag.whatif.changes import Changes
from nbgpudiag.whatif.editing.document import Document
from nbgpudiag.whatif.editing.edited_source import EditedSource
from nbgpudiag.whatif.source_edit import Sources

_TESTS = (ast.Compare, ast.UnaryOp, ast.BoolOp, ast.If, ast.IfExp)  # any other remainder is arithmetic


class Periods(NamedTuple):
    """In steps, the longest interval that only the baseline has, and that only the changed side has. 1 for none."""

    before: int = 1
    after: int = 1


def periods_of(sources: Sources, start: CellStart, source: EditedSource | None, asked: Changes) -> Periods:
    """Return the periods of a what-if that edits the source, or that overrides variables."""
    edited = {text.old: text.new for text in source.texts.values()} if source else {}
    old = list(sources.documents.values())
    new = [Document(one.name, edited[one.text]) if one.text in edited else one for one in old]
    return compare_intervals(old, new, start.cell.namespace, changes.values(asked))


def compare_intervals(
    old: Sequence[Document], new: Sequence[Document], namespace: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Periods:
    """`namespace` has the variables as the run left them, and `overrides` the changed side's own values."""
    old_literals = list(_literals(old))
    edited_literals = Counter(_literals(new)) - Counter(old_literals)
    old_values = {**dict(old_literals), **namespace}
    new_values = {**old_values, **dict(edited_literals.keys()), **overrides}
    before = Counter(_intervals(old, old_values))
    after = Counter(_intervals(new, new_values))
    return Periods(max(before - after, default=1), max(after - before, default=1))


def _nodes(documents: Sequence[Document]) -> Iterator[ast.AST]:
    for document in documents:
        yield from ast.walk(document.tree)


def _literals(documents: Sequence[Document]) -> Iterator[tuple[str, int]]:
    """Yield each name that an assignment, a keyword argument or a default gives a whole number, with that number."""
    for node in _nodes(documents):
        match node:
            case ast.Assign([target], ast.Constant(int(value))) | ast.AnnAssign(target, _, ast.Constant(int(value))):
                yield ast.unparse(target), value
            case ast.keyword(str(name), ast.Constant(int(value))):
                yield name, value
            case ast.arguments():
                for parameter, default in zip(reversed(node.args), reversed(node.defaults)):
                    if isinstance(default, ast.Constant) and isinstance(default.value, int):
                        yield parameter.arg, default.value


def _intervals(documents: Sequence[Document], values: Mapping[str, Any]) -> list[int]:
    """Return the intervals of the code's own tests and of the frameworks' arguments, in steps."""
    nodes = list(_nodes(documents))
    asserted = {part for node in nodes if isinstance(node, ast.Assert) for part in ast.walk(node)}
    tests = [node for node in nodes if isinstance(node, _TESTS) and node not in asserted]
    operands = [operand for test in tests for operand in ast.iter_child_nodes(test)]
    divisors = [one.right for one in operands if isinstance(one, ast.BinOp) and isinstance(one.op, ast.Mod)]
    intervals = _counts(divisors, values)

    keywords = [node for node in nodes if isinstance(node, ast.keyword) and node.arg]
    for framework in frameworks.FRAMEWORKS:
        accumulated = _counts([word.value for word in keywords if word.arg == framework.accumulation_keyword], values)
        steps_an_update = accumulated[-1] if accumulated else 1
        updates = _counts([word.value for word in keywords if word.arg in framework.interval_keywords], values)
        intervals += [count * steps_an_update for count in updates]
    return intervals


def _counts(expressions: list[ast.expr], values: Mapping[str, Any]) -> list[int]:
    """Return the values of those expressions that are known to be whole numbers above zero."""
    found = [_value_of(expression, values) for expression in expressions]
    return [value for value in found if type(value) is int and value > 0]


def _value_of(expression: ast.expr, values: Mapping[str, Any]) -> Any:
    """Return the value of a literal or a name, or None. It runs no code of the user's."""
    if isinstance(expression, ast.Constant):
        return expression.value
    name = ast.unparse(expression)
    if name in values or not isinstance(expression, ast.Attribute):
        return values.get(name)
    variable, _, path = name.partition(".")
    return stored(values.get(variable), path)
