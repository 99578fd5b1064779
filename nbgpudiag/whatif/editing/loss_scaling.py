"""Adding a GradScaler to a training step, which float16 needs so that small gradients are not lost."""

from __future__ import annotations

import ast
from collections.abc import Collection

from nbgpudiag.whatif.editing.document import Document, Rewrite, called_name, covers

SCALER = "grad_scaler"  # many notebooks have a `scaler` of scikit-learn's


def with_scaler(document: Document, line: int, optimizers: Collection[str]) -> list[Rewrite]:
    """Scale the backward pass and the update that follow the model's call on this line.

    `optimizers` are the variables that hold one. Returns nothing unless there is one plain backward pass and one plain
    update, with nothing but clipping to read the gradients.
    """
    block, _ = document.statements_on(line)
    nodes = [node for statement in block if statement.lineno >= line for node in ast.walk(statement)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    alone = {node.value: node for node in nodes if isinstance(node, ast.Expr)}  # the calls that are whole statements
    backward = [call for call in calls if called_name(call) == "backward"]
    updates = [call for call in calls if called_name(call) == "step" and _receiver(document, call) in optimizers]
    clipping = [call for call in calls if called_name(call).startswith("clip_grad")]
    reads_gradients = any(isinstance(node, ast.Attribute) and node.attr == "grad" for node in nodes)
    if len(backward) != 1 or len(updates) != 1 or len(clipping) > 1 or reads_gradients or SCALER in document.text:
        return []
    if any(call.args or call.keywords for call in backward + updates):
        return []
    if any(call not in alone for call in backward + updates + clipping):
        return []

    def replaced(call: ast.Call, *statements: str) -> Rewrite:
        separator = f"\n{document.indentation(call.lineno)}" if document.begins_line(call) else "; "
        return document.replacing(call, separator.join(statements))

    optimizer = _receiver(document, updates[0])
    outermost = next(statement for statement in document.tree.body if covers(statement, line))
    return [
        document.inserting_before(outermost, f'{SCALER} = torch.amp.GradScaler("cuda")'),
        replaced(backward[0], f"{SCALER}.scale({_receiver(document, backward[0])}).backward()"),
        *(replaced(call, f"{SCALER}.unscale_({optimizer})", document.segment(call)) for call in clipping),
        replaced(updates[0], f"{SCALER}.step({optimizer})", f"{SCALER}.update()"),
    ]


def _receiver(document: Document, call: ast.Call) -> str:
    """Return the text of the object whose method is called."""
    return document.segment(call.func.value) if isinstance(call.func, ast.Attribute) else ""
