"""A blamed line as a statement: what is around it, and what it runs."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Location
from nbgpudiag.record.totals import main_stage
from nbgpudiag.whatif.editing.document import FUNCTIONS, Document, called_name, called_names, covers
from nbgpudiag.whatif.source_edit import Sources

LOOPS = (ast.For, ast.While)
_TRAINING_CALLS = {"backward", "manual_backward", "training_step"}


@dataclass(frozen=True)
class Place:
    """A statement, and those that it is nested in up to its function, the innermost first."""

    document: Document
    statement: ast.stmt
    around: tuple[ast.stmt, ...]
    function: ast.stmt | None

    @classmethod
    def of(cls, document: Document, statement: ast.stmt) -> Place:
        start = document.start(statement)
        outer = [one for block in document.blocks() for one in block if one is not statement]
        around: list[ast.stmt] = []
        for one in reversed([one for one in outer if document.start(one) < start < document.end(one)]):
            if isinstance(one, FUNCTIONS):
                return cls(document, statement, tuple(around), one)
            around.append(one)
        return cls(document, statement, tuple(around), None)

    @property
    def parent(self) -> Place | None:
        return Place(self.document, self.around[0], self.around[1:], self.function) if self.around else None

    @property
    def loop(self) -> ast.For | ast.While | None:
        """The innermost loop around the statement."""
        return next((one for one in self.around if isinstance(one, LOOPS)), None)


class UserCode:
    """Answers questions on the user's code. Calls are followed into their functions by name, so it errs towards yes."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.record = sources.record

    def place_at(self, location: Location) -> Place | None:
        """Return the statement on a line. None if the line has several, or has changed since the run."""
        document = self.sources.documents.get(location.file)
        if document is None:
            return None
        _, statements = document.statements_on(location.line)
        if len(statements) != 1 or not document.line(location.line).strip().startswith(location.source.strip()[:20]):
            return None
        return Place.of(document, statements[0])

    @cached_property
    def functions(self) -> dict[str, list[tuple[Document, ast.stmt]]]:
        """The user's functions and methods by name."""
        found: dict[str, list[tuple[Document, ast.stmt]]] = {}
        for document in self.sources.documents.values():
            for node in ast.walk(document.tree):
                if isinstance(node, FUNCTIONS):
                    found.setdefault(node.name, []).append((document, node))
        return found

    def reached(self, document: Document, statement: ast.stmt) -> Iterator[tuple[Document, ast.stmt]]:
        """Yield a statement, and the user's functions that it may call."""
        pending = [(document, statement)]
        seen: set[str] = set()
        while pending:
            document, node = pending.pop()
            yield document, node
            calls = [
                call for call in ast.walk(node) if isinstance(call, ast.Call) and not self._is_optimizer_call(call)
            ]
            names = {called_name(call) for call in calls} - seen
            seen |= names
            pending += [function for name in names for function in self.functions.get(name, ())]

    def _is_optimizer_call(self, call: ast.Call) -> bool:
        """Whether the call is of a method of a variable that holds an optimizer."""
        return getattr(getattr(call.func, "value", None), "id", None) in self.sources.facts.optimizers

    def names_called(self, document: Document, statement: ast.stmt) -> set[str]:
        return {name for _, node in self.reached(document, statement) for name in called_names(node)}

    def trains(self, document: Document, statement: ast.stmt) -> bool:
        """Whether a statement makes training steps or a part of one that cannot be left out, or gives their batches."""
        loader = main_loader(self.record)
        if loader and self._reaches(document, statement, loader.used_at):
            return True
        if not any(self.record.steps.training) and self._reaches(document, statement, self.record.model.called_at):
            return True
        nodes = list(ast.walk(statement))
        if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes):
            return True
        if any(isinstance(node, ast.Call) and self._is_optimizer_call(node) and not node.args for node in nodes):
            return bool(called_names(statement) & {"step", *_TRAINING_CALLS})
        return bool(self.names_called(document, statement) & _TRAINING_CALLS)

    def calls_model(self, document: Document, statement: ast.stmt) -> bool:
        if self._reaches(document, statement, self.record.model.called_at):
            return True
        return bool(self.names_called(document, statement) & {*self.sources.facts.models})

    def _reaches(self, document: Document, statement: ast.stmt, line: Location | None) -> bool:
        if line is None:
            return False
        return any(one.name == line.file and covers(node, line.line) for one, node in self.reached(document, statement))

    def share_of(self, place: Place) -> float:
        """Return the share of the loop's sampled time in a statement, and in the user's functions that it calls."""
        stage = main_stage(self.record)
        samples = [sample for sample in self.record.samples if sample.stage == stage and not sample.worker]
        lines = {sample.location for sample in samples}
        reached = {line for line in lines if self._reaches(place.document, place.statement, line)}
        own_s = sum(sample.seconds for sample in samples if sample.location in reached)
        return own_s / sum(sample.seconds for sample in samples) if own_s else 0.0

    def callers(self, function: ast.stmt) -> list[Place]:
        """Return the statements that call a function, in code that still counts."""
        places = []
        for call in self.sources.current_calls(getattr(function, "name", "")):
            _, statements = call.document.statements_on(call.node.lineno)
            places += [Place.of(call.document, statement) for statement in statements]
        return places


def names_in(nodes: Sequence[ast.AST], context: type[ast.expr_context] = ast.expr_context) -> list[ast.Name]:
    """Return every use of a variable within the nodes, or only the loads or the stores."""
    names = [one for node in nodes for one in ast.walk(node) if isinstance(one, ast.Name)]
    return [name for name in names if isinstance(name.ctx, context)]
