"""The most that fixing one statement could gain: it runs once and its result is reused, or it keeps nothing new."""

from __future__ import annotations

import ast
import builtins
from typing import Any

from nbgpudiag.record.model import Record
from nbgpudiag.whatif import reuse
from nbgpudiag.whatif.changes.base import Change, Setup
from nbgpudiag.whatif.changes.text_edit import find_text, shortened
from nbgpudiag.whatif.editing.document import Document, Rewrite, called_name
from nbgpudiag.whatif.editing.kept_value import kept_by
from nbgpudiag.whatif.source_edit import Code, Sources

KEEPS = "keeps"  # `ceiling={"keeps": text}` is about memory
_FIRST = "_nbgpudiag_first"  # the builtin that such a statement passes its value through


class Ceiling(Change):
    key = "ceiling"
    modelled = False
    edits_source = True
    alters_batches = True
    keeps_no_code = True

    def for_value(self, value: Any) -> Change:
        return _KeepsNothingNew() if isinstance(value, dict) else self

    def check(self, value: Any) -> Any:
        if isinstance(value, dict) and list(value) == [KEEPS] and isinstance(value[KEEPS], str):
            return {KEEPS: self.check(value[KEEPS])}
        if not isinstance(value, str) or not value.strip():
            raise self.invalid(value, "the text with which a statement of yours begins, such as 'score = metric('")
        return value.lstrip()

    def label(self, value: Any, record: Record) -> str:
        return f"ceiling for {shortened(value[KEEPS] if isinstance(value, dict) else value)}"

    def caution(self, value: Any, record: Record) -> str:
        return "A ceiling, not a fix: the most that fixing this statement could gain."

    def code(self, value: Any, sources: Sources) -> Code:
        """Raises ValueError for text that is missing, is in several places, or has no result to reuse."""
        document, statement = _find_statement(value, sources)
        rewrite = made_free(document, statement) if statement else None
        if rewrite is None:
            raise ValueError(f"A ceiling needs an assignment, a call, an `if` or a `for`, not {shortened(value)}.")
        return [rewrite]

    def apply(self, value: Any, setup: Setup) -> None:
        setattr(builtins, reuse.NAME, reuse.Reuse())
        setup.stack.callback(delattr, builtins, reuse.NAME)


class _KeepsNothingNew(Ceiling):
    """The statement still computes its value, but always keeps the first one. So a list has its usual length."""

    def caution(self, value: Any, record: Record) -> str:
        return "A ceiling, not a fix: this statement keeps only its first value."

    def code(self, value: Any, sources: Sources) -> Code:
        document, statement = _find_statement(value[KEEPS], sources)
        kept = kept_by(statement) if statement else None
        if kept is None:
            raise ValueError(f"{shortened(value[KEEPS])} does not add to a list, a dict or a sum.")
        return [document.replacing(kept.value, f"({_FIRST}(({document.segment(kept.value)})))")]

    def apply(self, value: Any, setup: Setup) -> None:
        kept: list[Any] = []

        def first_value(item: Any) -> Any:
            if not kept:
                kept.append(item)
            return kept[0]

        setattr(builtins, _FIRST, first_value)
        setup.stack.callback(delattr, builtins, _FIRST)


def _find_statement(text: str, sources: Sources) -> tuple[Document, ast.stmt | None]:
    """Return the innermost statement in which a text begins."""
    found = find_text(text, text, sources)
    document = found.document
    offset = found.splices[0].start
    statements = [statement for block in document.blocks() for statement in block]
    around = [one for one in statements if document.start(one) <= offset < document.end(one)]
    return document, around[-1] if around else None


def made_free(document: Document, statement: ast.stmt) -> Rewrite | None:
    """Return the rewrite after which a statement costs next to nothing, or None for a sort that has none."""
    if isinstance(statement, ast.For):
        arguments = ", ".join([f"({document.segment(statement.iter)})", *_filled_lists(statement)])
        return document.replacing(statement.iter, f"{reuse.NAME}.first_round({arguments})")
    expression = _costly_part(statement)
    if expression is None or any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(expression)):
        return None
    inputs = ", ".join(_free_names(expression))
    computed = f"{reuse.NAME}.keep(({document.segment(expression)}), {inputs})"
    reused = f"({reuse.NAME}.result({inputs}) if {reuse.NAME}.has({inputs}) else {computed})"
    return document.replacing(expression, reused)


def _costly_part(statement: ast.stmt) -> ast.expr | None:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr="append"), [ast.Call() as item])):
            return item  # the list keeps its usual length
        case ast.Expr() | ast.Assign() | ast.AugAssign() | ast.AnnAssign() | ast.Return():
            return statement.value
        case ast.If() | ast.Assert():
            return statement.test
    return None


def _free_names(expression: ast.expr) -> list[str]:
    """Return the variables that an expression reads, without those of its own comprehensions and lambdas."""
    nodes = list(ast.walk(expression))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    own = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return sorted({name.id for name in names} - own)


def _filled_lists(loop: ast.For) -> list[str]:
    """Return the variables from before a loop to which it appends."""
    nodes = list(ast.walk(loop))
    own = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    appends = [node for node in nodes if isinstance(node, ast.Call) and called_name(node) in ("append", "extend")]
    owners = [getattr(call.func, "value", None) for call in appends]
    return sorted({owner.id for owner in owners if isinstance(owner, ast.Name)} - own)
