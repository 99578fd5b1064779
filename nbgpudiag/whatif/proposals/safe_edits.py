"""Edits of a blamed statement that leave the training as it is. Each function returns None where it is not sure."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from nbgpudiag.whatif.editing.document import Document, Splice, called_name, called_names, last_line
from nbgpudiag.whatif.proposals.blamed import Place, UserCode, names_in

_FREEING: tuple[str, ...] = ("torch.cuda.empty_cache", "cuda.empty_cache", "gc.collect")
_WAITING = ("torch.cuda.synchronize", "cuda.synchronize")
# With streams, events or a copy that does not wait for its end on the host, a `synchronize()` may be needed.
_NEEDS_WAITING = re.compile(r"Stream\(|Event\(|CUDAGraph|(cpu|copy_\().*non_blocking")
# Functions and methods of PyTorch and NumPy that give the same result for the same arguments, and change none.
_PURE = re.compile(
    r"arange|linspace|eye|ones|full|tri[lu]|tensor|as_tensor|from_numpy|array|sin|cos|exp|log|sqrt|pow|outer|matmul"
    r"|inv|pinv|cholesky|cdist|meshgrid|stack|cat|concatenate|sort|argsort|cumsum|mean|std|sum|norm|len|range"
    r"|to|cuda|float|double|half|long|bool|astype|view|reshape|unsqueeze|repeat|expand|transpose|permute"
)
_GRADIENT_SWITCHES = {"no_grad", "inference_mode", "set_grad_enabled", "enable_grad", "grad", "requires_grad_"}


class Proposal(NamedTuple):
    """A button's edit of one document."""

    name: str
    caution: str  # what it alters
    document: Document
    splices: tuple[Splice, ...]


def replacing(document: Document, node: ast.expr | ast.stmt, text: str) -> Splice:
    return Splice(document.start(node), document.end(node), text)


def nested(place: Place, header: str) -> Splice | None:
    """Put a statement into a new block. None if that would alter a string of several lines, or it shares its line."""
    document = place.document
    statement = place.statement
    texts = [node for node in ast.walk(statement) if isinstance(node, ast.Constant | ast.JoinedStr)]
    if not document.begins_line(statement) or any(last_line(text) > text.lineno for text in texts):
        return None
    indent = document.indentation(statement.lineno)
    level = "\t" if "\t" in indent else "    "
    body = re.sub(r"\n(?=.)", f"\n{level}", document.segment(statement))
    return replacing(document, statement, f"{header}\n{indent}{level}{body}")


def without_call(place: Place, code: UserCode) -> Proposal | None:
    """Drop a call that frees memory or only waits, with the others of its sort in the same block."""
    document = place.document
    if _bare_call(place.statement) in _FREEING:
        calls, caution = _FREEING, "Unused memory stays reserved for longer."
    elif _bare_call(place.statement) in _WAITING:
        calls, caution = _WAITING, "Times that you take on the CPU no longer include the GPU's work."
        if any(_NEEDS_WAITING.search(text) for text in code.sources.texts.values()):
            return None
    else:
        return None
    block, _ = document.statements_on(place.statement.lineno)
    dropped = [one for one in block if _bare_call(one) in calls]
    splices = [replacing(document, one, "pass") for one in dropped]
    return Proposal(f"No {_bare_call(place.statement).rpartition('.')[2]}()", caution, document, tuple(splices))


def _bare_call(statement: ast.stmt) -> str:
    """Return the called function as it is written, if the statement is only a call, and else no text."""
    match statement:
        case ast.Expr(ast.Call(function)):
            return ast.unparse(function)
    return ""


def without_debugging(place: Place) -> Proposal | None:
    """Turn off anomaly detection, in any of its spellings."""
    document = place.document
    header = getattr(place.statement, "items", [place.statement])
    for node in (node for part in header for node in ast.walk(part)):
        match node:
            case ast.Call(args=[value, *_]) if called_name(node) == "set_detect_anomaly":
                splice = replacing(document, value, "False")
            case ast.Call(ast.Attribute(module, "detect_anomaly")):
                splice = replacing(document, node, f"{document.segment(module)}.set_detect_anomaly(False)")
            case ast.keyword("detect_anomaly" | "mode", ast.Constant(True) as value):
                splice = replacing(document, value, "False")
            case _:
                continue
        return Proposal("No debugging", "A NaN in a gradient no longer raises an error.", document, (splice,))
    return None


def summed_on_gpu(place: Place) -> Proposal | None:
    """Keep a running sum on the GPU, if the loop does not read it in every step. It has a Python float's precision."""
    match place.statement:
        case ast.AugAssign(ast.Name() as total, ast.Add(), value) if place.loop:
            reads = _items_in_arithmetic(value)
        case _:
            return None
    every_step = [one.test if isinstance(one, ast.If) else one for one in place.loop.body]
    every_step.append(getattr(place.loop, "test", total))
    if not reads or any(name.id == total.id and name is not total for name in names_in(every_step)):
        return None
    document = place.document
    splices = [Splice(document.end(read.func) - len("item"), document.end(read), "detach().double()") for read in reads]
    caution = f"`{total.id}` becomes a tensor: read it with .item() after the loop."
    return Proposal("Sum on the GPU", caution, document, tuple(splices))


def _items_in_arithmetic(value: ast.expr) -> list[ast.Call]:
    match value:
        case ast.Call(ast.Attribute(attr="item"), [], []):
            return [value]
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), right):
            return _items_in_arithmetic(left) + _items_in_arithmetic(right)
    return []


def before_the_loop(place: Place, code: UserCode, namespace: Mapping[str, Any]) -> Proposal | None:
    """Move an assignment above its loop, if it computes the same in each round and nothing changes its result."""
    document = place.document
    statement = place.statement
    loop = place.loop
    match statement:
        case ast.Assign([ast.Name() as target], value) if loop and statement in loop.body and not place.function:
            calls = [node for node in ast.walk(value) if isinstance(node, ast.Call)]
        case _:
            return None
    if not all(_PURE.fullmatch(called_name(call)) and called_name(call) not in code.functions for call in calls):
        return None
    own = names_in([statement])
    others = [name for name in names_in([loop]) if name not in own]
    functions = [function for definitions in code.functions.values() for _, function in definitions]
    in_functions = {name.id for name in names_in(functions)}
    assigned = {name.id for name in names_in([loop, *functions], ast.Store)}
    for name in {name.id for name in names_in([value])} - {"len", "range", "float"}:
        is_shared = name in in_functions or any(other.id == name for other in others)
        if name in assigned or not _stays(namespace.get(name), is_shared=is_shared):
            return None
    uses = [name for name in others if name.id == target.id]
    if target.id in in_functions or not all(use.lineno > statement.lineno and _only_reads(use, loop) for use in uses):
        return None
    if not document.begins_line(loop) or not document.begins_line(statement) or len(loop.body) == 1:
        return None
    moved = f"{document.segment(statement)}\n{document.indentation(loop.lineno)}"
    following = document.line_start(last_line(statement) + 1)
    splices = (
        Splice(document.start(loop), document.start(loop), moved),
        Splice(document.line_start(statement.lineno), following, ""),
    )
    return Proposal("Once before the loop", f"All steps share one `{target.id}`.", document, splices)


def _stays(value: Any, *, is_shared: bool) -> bool:
    """Whether a value is constant. An array counts only if no other code of the loop names it."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in ("torch", "numpy", "math")
    if isinstance(value, np.ndarray | torch.Tensor):
        return not is_shared and not getattr(value, "requires_grad", False)
    return isinstance(value, int | float | str | torch.device | torch.dtype)


def _only_reads(use: ast.expr, loop: ast.stmt) -> bool:
    """Whether a use can neither change the value nor give it another name."""
    parent = next(node for node in ast.walk(loop) if use in ast.iter_child_nodes(node))
    match parent:
        case ast.BinOp() | ast.Compare() | ast.UnaryOp():
            return True
        case ast.Subscript(value, ctx=ast.Load()):
            return value is not use or _only_reads(parent, loop)
        case ast.Attribute(attr=method, ctx=ast.Load()):
            return bool(_PURE.fullmatch(method)) and method != "sort" and _only_reads(parent, loop)
        case ast.Call(function):  # a method's result may be the value itself, and so may be changed in its turn
            return _only_reads(parent, loop) if function is use else not called_name(parent).endswith("_")
    return False


def without_gradients(place: Place, code: UserCode) -> Proposal | None:
    """Evaluate under `no_grad`, if nothing in or around the statement switches or takes gradients."""
    document = place.document
    scopes = [node for _, node in code.reached(document, place.statement)]
    scopes += [item for one in place.around for item in getattr(one, "items", ())]
    scopes += getattr(place.function, "decorator_list", ())
    words = {getattr(node, "attr", None) or getattr(node, "id", None) for one in scopes for node in ast.walk(one)}
    if words & _GRADIENT_SWITCHES or "step" in called_names(place.statement):
        return None
    header = code.sources.with_torch(document, "with torch.no_grad():", document.indentation(place.statement.lineno))
    splice = nested(place, header)
    return Proposal("Evaluate under no_grad", "Its results have no gradients.", document, (splice,)) if splice else None
