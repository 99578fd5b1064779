"""Finding the user's names for the modules that the loop calls, and the place for a line that alters one."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from nbgpudiag.record.model_parts import ModelPart
from nbgpudiag.runtime import module_tree, passive
from nbgpudiag.whatif.editing.document import Document, Rewrite, Splice, last_line
from nbgpudiag.whatif.editing.history import Statement

NO_MODEL = "No variable of yours was found that holds the model."


class Named(NamedTuple):
    """A part of the model, as the user's code can name it."""

    variable: str
    path: str  # an expression, such as "model" or "module.encoder"
    part: ModelPart


def name_parts(parts: Sequence[ModelPart], variables: Mapping[str, torch.nn.Module], cell: str) -> list[Named]:
    """Return the modules that look like these parts. Variables that the `cell`'s text mentions are preferred."""
    mentioned = set(re.findall(r"\w+", cell))
    found: dict[int, Named] = {}
    for part in parts:
        matches = [
            (id(module), Named(variable, path, part))
            for variable, root in variables.items()
            for path, module in _look_alikes(part, root, variable)
        ]
        likeliest = [match for match in matches if match[1].variable in mentioned] or matches
        for identity, named in sorted(likeliest, key=lambda match: len(match[1].path)):
            found.setdefault(identity, named)
    return list(found.values())


def _look_alikes(part: ModelPart, module: torch.nn.Module, path: str) -> Iterator[tuple[str, torch.nn.Module]]:
    parameters = module_tree.count_parameters(module)
    if (type(module).__name__, parameters) == (part.name, part.parameters):
        yield path, module
    elif parameters >= part.parameters:
        for name, child in passive.attributes(module).get("_modules", {}).items():
            if child is not None:
                accessor = f".{name}" if name.isidentifier() else f".get_submodule({name!r})"
                yield from _look_alikes(part, child, path + accessor)


def below_definition(documents: Sequence[Document], variable: str, line: str) -> Rewrite | None:
    """Put a line below the last top-level statement that binds a variable, so before its optimizer is made."""
    for document in reversed(documents):
        for statement in reversed(document.tree.body):
            if variable not in Statement(document.name, statement).binds:
                continue
            if isinstance(statement, ast.For | ast.While):
                return None  # a sweep, whose training is over by the next line
            last = last_line(statement)
            end = document.line_start(last) + len(document.line(last).encode())
            return Rewrite(document, last, last, (Splice(end, end, f"\n{line}"),))
    return None
