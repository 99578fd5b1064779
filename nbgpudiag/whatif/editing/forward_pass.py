"""Finding the statements that compute a step's loss, and putting them into a `with` block."""

from __future__ import annotations

import ast
from collections.abc import Collection

from nbgpudiag.whatif.editing.document import MAGIC, Document, Rewrite, Splice, called_names, is_compound, last_line

_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign)
_UPDATES = {"backward", "manual_backward", "step"}  # PyTorch's and the frameworks' methods, which must stay outside
DEFAULT_INDENT = "    "
LOSS = "step_loss"  # in many notebooks, `loss` is the loss function


def wrapped(document: Document, line: int, header: str, models: Collection[str]) -> Rewrite | None:
    """Put the model's call on this line, and what leads from it to the loss, under `header`.

    `models` are the variables that hold modules. Returns None if the call is not in a statement of its own, apart
    from the backward pass.
    """
    block, on_line = document.statements_on(line)
    simple = [statement for statement in on_line if not is_compound(statement) and called_names(statement)]
    calling = [statement for statement in simple if called_names(statement) & {*models}] or simple
    if not calling or called_names(calling[0]) & _UPDATES:
        return None
    index = block.index(calling[0])
    first = index
    while first and isinstance(block[first - 1], _ASSIGNMENTS) and called_names(block[first - 1]) & {*models}:
        first -= 1
    return _wrapping(document, block, first, _end_of_loss(document, block, index), header)


def split_from_backward(document: Document, line: int, header: str) -> Rewrite | None:
    """Compute the loss of `model(x).mean().backward()` or `backward(model(x).mean())` first, under `header`.

    Returns None unless the line is one such statement.
    """
    _, on_line = document.statements_on(line)
    if len(on_line) != 1 or LOSS in document.text:
        return None
    (statement,) = on_line
    if not document.begins_line(statement) or last_line(statement) != statement.lineno:
        return None
    loss = _differentiated(statement)
    if loss is None or not called_names(loss) or called_names(loss) & (_UPDATES | {"scale"}):
        return None
    indent = document.indentation(line)
    start = document.start(statement)
    first = f"{header}\n{indent}{_indent_unit(document)}{LOSS} = {document.segment(loss)}\n{indent}"
    splices = (Splice(start, start, first), Splice(document.start(loss), document.end(loss), LOSS))
    return Rewrite(document, line, line, splices)


def _differentiated(statement: ast.stmt) -> ast.expr | None:
    """Return the loss, if the statement is a backward pass."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(loss, "backward"), args=[])):
            return loss
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(), "backward" | "manual_backward"), args=[loss])):
            return loss
    return None


def _end_of_loss(document: Document, block: list[ast.stmt], call: int) -> int:
    """Return the index of the last statement before the backward pass that computes with the model's result."""
    derived = _names(block[call], ast.Store)
    last = call
    for index, statement in enumerate(block[call + 1 :], call + 1):
        if called_names(statement) & _UPDATES or MAGIC in document.segment(statement):
            break
        assigned = _names(statement, ast.Store)
        if _names(statement, ast.Load) & derived and (assigned or isinstance(statement, ast.Return)):
            derived |= assigned
            last = index
    return last


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, use)}


def _wrapping(document: Document, block: list[ast.stmt], first: int, last: int, header: str) -> Rewrite:
    """Indent `block[first]` to `block[last]`. Statements that share their lines each get a line of their own."""
    unit = _indent_unit(document)
    indent = document.indentation(block[0].lineno)
    top = block[first].lineno
    bottom = last_line(block[last])
    inner_lines = set(range(top + 1, bottom + 1)) - _lines_in_strings(block[first : last + 1])
    if not document.begins_line(block[0]):  # as in `for x in rows: step(x)`
        indent += unit
        top = block[0].lineno
        bottom = last_line(block[-1])

    splices = []
    for index, statement in enumerate(block):
        if top <= statement.lineno <= bottom and not document.begins_line(statement):
            start = document.start(statement)
            previous_end = len(document.data[:start].rstrip(b" \t;"))
            splices.append(Splice(previous_end, start, f"\n{indent}{unit if first < index <= last else ''}"))
    start = document.start(block[first])
    splices.append(Splice(start, start, f"{header}\n{indent}{unit}"))
    for line in sorted(inner_lines):
        if document.line(line).strip():
            splices.append(Splice(document.line_start(line), document.line_start(line), unit))
    return Rewrite(document, top, bottom, tuple(splices))


def _indent_unit(document: Document) -> str:
    """Return one level of indentation, as the user writes it."""
    indents = [document.indentation(block[0].lineno) for block in document.blocks()]
    return next((indent for indent in indents if indent), DEFAULT_INDENT)


def _lines_in_strings(statements: list[ast.stmt]) -> set[int]:
    """Return the lines that begin inside a string, whose value more indentation would change."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    strings = [node for node in nodes if isinstance(node, ast.Constant | ast.JoinedStr)]
    return {line for node in strings for line in range(node.lineno + 1, last_line(node) + 1)}
