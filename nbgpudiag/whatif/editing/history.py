"""Which statements of the earlier cells must run again, so that an edit reaches the profiled cell."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import NamedTuple

from nbgpudiag.sandbox.state.reach import Names, names_in
from nbgpudiag.whatif.editing.document import FUNCTIONS, Document, called_name, called_names, first_line, last_line

_DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_MOVES = {"to"}  # the method with which a module is changed in place

Chain = tuple[int, ...]  # the statement that bound a variable, and those that have changed its value since


class Lines(NamedTuple):
    """An edited range of a cell or file."""

    file: str
    first: int
    last: int


@dataclass(frozen=True, eq=False)
class Statement:
    """A top-level statement of an earlier cell."""

    cell: str
    node: ast.stmt

    @cached_property
    def _names(self) -> Names:
        try:
            return names_in(compiled(self.node, "<cell>"))
        except SyntaxError:  # such as a `return` outside a function
            return Names(frozenset(), frozenset(), frozenset(), reflective=False)

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, _DEFINITIONS)

    @property
    def reads(self) -> frozenset[str]:
        return self._names.read

    @property
    def binds(self) -> frozenset[str]:
        return frozenset([self.node.name]) if isinstance(self.node, _DEFINITIONS) else self._names.assigned

    def is_fresh(self, name: str) -> bool:
        """Whether it binds the name without using its old value, unlike `loader = prepare(loader)`."""
        return self.is_definition or name not in self.reads

    @cached_property
    def method_call(self) -> ast.Call | None:
        """The call, if the statement is no more than `variable.method(...)`."""
        match self.node:
            case ast.Expr(ast.Call(ast.Attribute()) as call):
                return call
        return None

    @cached_property
    def alters(self) -> set[str]:
        """The variables whose items or attributes it sets, or whose method it calls."""
        if self.is_definition:
            return set()
        parts = [node for node in ast.walk(self.node) if isinstance(node, ast.Attribute | ast.Subscript)]
        targets: list[ast.expr] = [node for node in parts if isinstance(node.ctx, ast.Store)]
        if self.method_call:
            targets.append(self.method_call.func)
        return {name for name in map(_variable_of, targets) if name}


class History:
    """The earlier cells, in the order that they ran. `files` are those whose functions they may call."""

    def __init__(self, cells: Sequence[Document], files: Iterable[Document]) -> None:
        self._statements = [Statement(cell.name, node) for cell in cells for node in cell.tree.body]
        self._documents = {document.name: document for document in (*files, *cells)}

    def to_run_again(self, edited: Sequence[Lines], needed: Collection[str], *, whole_cells: bool) -> list[Statement]:
        """Return the statements that give the `needed` variables the values that they would have after the edits.

        A function whose body is edited gets its new code in place. With `whole_cells` it is defined anew instead,
        as when the user runs its cell, so that what was made from the old definition must be made again too.
        """
        direct = set()
        for index, statement in enumerate(self._statements):
            own = [lines for lines in edited if lines.file == statement.cell and _overlaps(statement.node, lines)]
            if any(whole_cells or not functions_around(self._documents[lines.file], lines) for lines in own):
                direct.add(index)
        flow = _Flow(self._statements, direct, self._callers_of_edited(edited))
        return [self._statements[index] for index in sorted(flow.leading_to(needed))]

    def is_current(self, file: str, line: int) -> bool:
        """Whether a line still counts. It does not if a later cell has repeated its statement or bound its names."""
        for index, statement in enumerate(self._statements):
            if statement.cell == file and _overlaps(statement.node, Lines(file, line, line)):
                later = [other for other in self._statements[index:] if other.cell != file]
                rebound = {name for other in later for name in other.binds if other.is_fresh(name)}
                if statement.binds and statement.binds <= rebound:
                    return False
                return ast.dump(statement.node) not in (ast.dump(other.node) for other in later)
        return True

    def _callers_of_edited(self, edited: Sequence[Lines]) -> set[str]:
        """Return the names whose call runs an edited line. A class's name stands for its constructor."""
        known = [lines for lines in edited if lines.file in self._documents]
        reached = {name for lines in known for name in functions_around(self._documents[lines.file], lines)}
        names: set[str] = set()
        while reached:
            names |= {self._call_names[function] for function in reached}
            reached = {
                function
                for function, name in self._call_names.items()
                if name not in names and self._calls[function] & names
            }
        return names

    @cached_property
    def _call_names(self) -> dict[ast.stmt, str]:
        """The name by which each function is called."""
        names: dict[ast.stmt, str] = {}
        for document in self._documents.values():
            for parent in ast.walk(document.tree):
                for node in ast.iter_child_nodes(parent):
                    if isinstance(node, FUNCTIONS):
                        constructs = isinstance(parent, ast.ClassDef) and node.name in _CONSTRUCTORS
                        names[node] = getattr(parent, "name", "") if constructs else node.name
        return names

    @cached_property
    def _calls(self) -> dict[ast.stmt, set[str]]:
        return {function: called_names(function) for function in self._call_names}


class _Flow:
    """How values pass from statement to statement, and which statements an edit makes stale."""

    def __init__(self, statements: list[Statement], edited: set[int], edited_calls: set[str]) -> None:
        self._statements = statements
        self._edited = edited
        self._stale = set(edited)
        self._chains: dict[str, Chain] = {}  # as they are after the last statement
        self._inputs: list[dict[str, Chain]] = []  # of each statement, as they were when it ran
        self._settings: set[int] = set()  # the statements that bind or alter no variable of the user's
        for index, statement in enumerate(statements):
            self._inputs.append(self._read_by(statement))
            calls_edited = not statement.is_definition and bool(called_names(statement.node) & edited_calls)
            if calls_edited or self._reads_stale(index):
                self._stale.add(index)
            self._note_results(index)

    def _read_by(self, statement: Statement) -> dict[str, Chain]:
        """Include the variables that are read by the functions and classes which the statement names."""
        found: dict[str, Chain] = {}
        pending = list(statement.reads)
        while pending:
            name = pending.pop()
            if name in self._chains and name not in found:
                found[name] = self._chains[name]
                origin = self._statements[found[name][0]]
                if origin.is_definition:
                    pending += origin.reads
        return found

    def _reads_stale(self, index: int) -> bool:
        """Loops and calls of methods are passed over: those that read a loader or a trainer are earlier training."""
        statement = self._statements[index]
        if statement.is_definition or isinstance(statement.node, ast.For | ast.While):
            return False
        if statement.method_call and called_name(statement.method_call) not in _MOVES:
            return False
        return any(self._stale.intersection(chain) for chain in self._inputs[index].values())

    def _note_results(self, index: int) -> None:
        statement = self._statements[index]
        altered = [name for name in statement.alters if not self._is_imported(name)]
        if not altered and not statement.binds:
            self._settings.add(index)
        if index in self._stale or not statement.method_call:
            for name in altered:
                self._chains[name] = (*self._chains.get(name, ()), index)
        self._chains.update(dict.fromkeys(statement.binds, (index,)))

    def _is_imported(self, name: str) -> bool:
        chain = self._chains.get(name)
        return bool(chain and isinstance(self._statements[chain[0]].node, ast.Import | ast.ImportFrom))

    def leading_to(self, needed: Collection[str]) -> set[int]:
        """Return the stale statements that these variables come from, and what those need in turn."""
        pending = [index for name in needed for index in self._chains.get(name, ()) if index in self._stale]
        pending += self._edited & self._settings
        chosen: set[int] = set()
        while pending:
            index = pending.pop()
            if index in chosen:
                continue
            chosen.add(index)
            for name, chain in self._inputs[index].items():
                is_rebound = chain[0] != self._chains[name][0]  # so the kernel no longer has the value that it read
                pending += chain if is_rebound else self._stale.intersection(chain)
            for name in self._statements[index].binds.intersection(needed):
                pending += self._chains[name]
        return chosen


def compiled(statement: ast.stmt, filename: str) -> CodeType:
    """Compile a top-level statement by itself, as IPython does."""
    module = ast.Module([statement], type_ignores=[])
    code: CodeType = compile(module, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return code


def functions_around(document: Document, lines: Lines) -> list[ast.stmt]:
    """Return the functions whose body these lines begin in. A default or a decorator is no part of a body."""
    functions = [node for node in ast.walk(document.tree) if isinstance(node, FUNCTIONS)]
    return [
        function
        for function in functions
        if function.lineno < lines.first <= last_line(function) and lines.last >= first_line(function.body[0])
    ]


def _overlaps(statement: ast.stmt, lines: Lines) -> bool:
    return first_line(statement) <= lines.last and lines.first <= last_line(statement)


def _variable_of(node: ast.expr) -> str | None:
    """Return "a" for `a.b[c].d`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
