"""Edits of a statement that keeps memory from step to step. Each function returns None where it is not sure."""

from __future__ import annotations

import ast

from nbgpudiag.whatif.editing.document import called_name, called_names, is_compound
from nbgpudiag.whatif.editing.kept_value import KeptValue, kept_by
from nbgpudiag.whatif.proposals import safe_edits
from nbgpudiag.whatif.proposals.blamed import Place, UserCode
from nbgpudiag.whatif.proposals.safe_edits import Proposal, replacing

MOST_CALLERS = 3  # functions that a result is followed out of
_DIFFERENTIATING = {"backward", "manual_backward", "grad"}
_NEEDS_NO_BRACKETS = (ast.Name, ast.Call, ast.Attribute, ast.Subscript)


def detached(place: Place, kept: KeptValue) -> Proposal | None:
    """Keep a tensor without its autograd graph."""
    if not isinstance(kept.value, (*_NEEDS_NO_BRACKETS, ast.BinOp)) or "detach" in called_names(kept.value):
        return None
    caution = f"No gradient flows through `{ast.unparse(kept.holder)}`."
    return _with_method(place, kept.value, "detach", "Detach it", caution)


def cloned(place: Place, kept: KeptValue) -> Proposal | None:
    """Keep a copy of a slice, which would hold its whole tensor."""
    if not isinstance(kept.value, ast.Subscript) or not isinstance(kept.value.slice, ast.Tuple | ast.Slice):
        return None
    return _with_method(place, kept.value, "clone", "Keep a copy", "It no longer shares memory with the batch.")


def _with_method(place: Place, value: ast.expr, method: str, name: str, caution: str) -> Proposal:
    text = place.document.segment(value)
    if not isinstance(value, _NEEDS_NO_BRACKETS):
        text = f"({text})"
    return Proposal(name, caution, place.document, (replacing(place.document, value, f"{text}.{method}()"),))


def evaluated_without_gradients(place: Place, code: UserCode) -> Proposal | None:
    """Put a call of the model under `no_grad`, with the loop around it if that does not train."""
    if feeds_backward(place, code):
        return None
    outer = place.parent
    if outer and isinstance(outer.statement, ast.For) and not _differentiates(outer, code):
        place = outer
    return None if _differentiates(place, code) else safe_edits.without_gradients(place, code)


def _differentiates(place: Place, code: UserCode) -> bool:
    return bool(code.names_called(place.document, place.statement) & {*_DIFFERENTIATING, "fit"})


def feeds_backward(place: Place, code: UserCode, callers_left: int = MOST_CALLERS) -> bool:
    """Whether what a statement assigns, keeps or returns may reach a backward pass, in the statements below it."""
    if isinstance(place.statement, ast.Return):
        return _callers_differentiate(place, code, callers_left)
    derived = _written_by(place.statement)
    nodes = ast.walk(place.function or place.document.tree)
    simple = [node for node in nodes if isinstance(node, ast.stmt) and not is_compound(node)]
    for statement in sorted(simple, key=place.document.start):
        if place.document.start(statement) <= place.document.start(place.statement):
            continue
        if not derived & _read_by(statement):
            if isinstance(statement, ast.Assign):
                derived -= {ast.unparse(target) for target in statement.targets}
            continue
        if code.names_called(place.document, statement) & _DIFFERENTIATING:
            return True
        if isinstance(statement, ast.Return) and _callers_differentiate(place, code, callers_left):
            return True
        derived |= _written_by(statement)
    return False


def _callers_differentiate(place: Place, code: UserCode, callers_left: int) -> bool:
    """A function that no line of the user's calls, such as `training_step`, is called by a library that may."""
    callers = code.callers(place.function) if place.function else []
    if not callers or not callers_left:
        return True
    for caller in callers:
        calls = [node for node in ast.walk(caller.statement) if isinstance(node, ast.Call)]
        if any(called_name(call) in _DIFFERENTIATING for call in calls):
            return True
        if feeds_backward(caller, code, callers_left - 1):
            return True
    return False


def _variables(statement: ast.stmt, context: type[ast.expr_context]) -> set[str]:
    nodes = [node for node in ast.walk(statement) if isinstance(node, ast.Name | ast.Attribute)]
    return {ast.unparse(node) for node in nodes if isinstance(node.ctx, context)}


def _read_by(statement: ast.stmt) -> set[str]:
    return _variables(statement, ast.Load)


def _written_by(statement: ast.stmt) -> set[str]:
    kept = kept_by(statement)
    return _variables(statement, ast.Store) | ({ast.unparse(kept.holder)} if kept else set())
