"""Finding the user's own lines and editing copies of them. The notebook itself is never touched."""

from __future__ import annotations

import ast
import linecache
import re
import sys
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from nbgpudiag.frameworks.framework import Arguments
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Location, Record
from nbgpudiag.record.results import Finding
from nbgpudiag.sandbox.user_objects import is_users


@dataclass(frozen=True)
class Facts:
    """What is known of a run and its reruns, from which the code to keep is written."""

    record: Record
    findings: Sequence[Finding]
    cells: Mapping[str, str]  # every cell's source by its name, such as "Cell 7"
    source: str  # of the profiled cell
    loader_names: Sequence[str] = ()  # the variables that hold the training loader
    made_at: Location | None = None  # the line that made it, if a rerun ran that line
    packages: Collection[str] = ()  # those that the loop runs in


@dataclass(frozen=True)
class Snippet:
    """Code for the user to copy, and the line that it replaces if there is one."""

    text: str
    place: Location | None = None


@dataclass(frozen=True, order=True)
class _Edit:
    """A replacement for a range of the source. Offsets are in UTF-8 bytes, as `ast` counts them."""

    start: int
    end: int
    text: str


@dataclass(frozen=True)
class CallSite:
    """One call in the user's code."""

    file: str
    source: str  # of the whole file or cell
    statement: ast.stmt  # the innermost one around the call
    node: ast.Call
    function: str  # the name of the function around it, or ""

    @property
    def name(self) -> str:
        """The last part of the called name: "DataLoader" for `data.DataLoader(...)`."""
        return ast.unparse(self.node.func).rpartition(".")[2]

    @cached_property
    def _lines(self) -> list[bytes]:
        return self.source.encode().splitlines(keepends=True)

    def edited(self, arguments: Arguments, positions: Mapping[str, int] | None = None) -> Snippet:
        """Return the call's statement with these arguments, and all else as the user wrote it.

        `positions` gives the index of the arguments that may have been passed by position.
        """
        first, last = self._shown_lines()
        text = b"".join(self._lines[first - 1 : last])
        origin = self._offset(first, 0)
        for edit in sorted(self._edits(arguments, positions or {}), reverse=True):
            text = text[: edit.start - origin] + edit.text.encode() + text[edit.end - origin :]
        place = Location(self.file, first, self._lines[first - 1].decode().strip())
        return Snippet(textwrap.dedent(text.decode()).rstrip(), place)

    def whole_statement(self) -> Snippet | None:
        """Return the call's statement, or None if that is a block or shares its lines with other code."""
        statement = self.statement
        if hasattr(statement, "body"):
            return None
        lines = self._lines[statement.lineno - 1 : statement.end_lineno]
        before = lines[0][: statement.col_offset].strip()
        after = lines[-1][statement.end_col_offset :].strip(b" \t\r\n;")
        if before or (after and not after.startswith(b"#")):
            return None
        return self.edited({})

    def _shown_lines(self) -> tuple[int, int | None]:
        """Return the first and last line to show: the whole statement, but of a loop or a block only the call."""
        if hasattr(self.statement, "body"):
            return self.node.lineno, self.node.end_lineno
        return self.statement.lineno, self.statement.end_lineno

    def _edits(self, arguments: Arguments, positions: Mapping[str, int]) -> list[_Edit]:
        keywords = {keyword.arg: keyword for keyword in self.node.keywords}
        edits = []
        added = {}
        for key, value in arguments.items():
            if value is None:
                if key in keywords:
                    edits += self._removal(keywords[key])
            elif key in keywords:
                edits.append(self._replacement(keywords[key].value, value))
            elif key in positions and positions[key] < len(self.node.args):
                edits.append(self._replacement(self.node.args[positions[key]], value))
            else:
                added[key] = value
        if not added:
            return edits
        unpacked = keywords.get(None)
        if unpacked:
            edits.append(self._merge_into(unpacked.value, added))
        else:
            edits.append(self._addition(", ".join(f"{key}={value}" for key, value in added.items())))
        return edits

    def _merge_into(self, mapping: ast.expr, arguments: Mapping[str, str]) -> _Edit:
        """A mapping passed with `**` may hold the same keys, and a keyword that is given twice is an error."""
        entries = "".join(f', "{key}": {value}' for key, value in arguments.items())
        old = ast.get_source_segment(self.source, mapping)
        is_atom = isinstance(mapping, ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.Dict)
        operand = old if is_atom else f"({old})"
        return self._replacement(mapping, f"{{**{operand}{entries}}}")

    def _replacement(self, old: ast.expr, text: str) -> _Edit:
        return _Edit(self._start(old), self._end(old), text)

    def _removal(self, keyword: ast.keyword) -> list[_Edit]:
        """Remove an argument together with the comma before it. A first argument has none, and stays."""
        earlier = [end for end in self._argument_ends() if end <= self._start(keyword)]
        return [_Edit(max(earlier), self._end(keyword), "")] if earlier else []

    def _addition(self, text: str) -> _Edit:
        if ends := self._argument_ends():
            return _Edit(max(ends), max(ends), f", {text}")
        closing_bracket = self._end(self.node) - 1
        return _Edit(closing_bracket, closing_bracket, text)

    def _argument_ends(self) -> list[int]:
        arguments: list[ast.expr | ast.keyword] = [*self.node.args, *self.node.keywords]
        return [self._end(argument) for argument in arguments]

    def _offset(self, line: int, column: int) -> int:
        return sum(len(text) for text in self._lines[: line - 1]) + column

    def _start(self, node: ast.expr | ast.keyword) -> int:
        return self._offset(node.lineno, node.col_offset)

    def _end(self, node: ast.expr | ast.keyword) -> int:
        return self._offset(node.end_lineno or node.lineno, node.end_col_offset or 0)


class _LoaderEvidence(NamedTuple):
    """The signs that a call made the training loader, the strongest first."""

    ran_there: bool
    assigns_its_name: bool
    size_fits: bool
    looks_like_training: bool
    in_a_cell: bool


class Sources:
    """The user's code that led up to the profiled run."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.record = facts.record
        self.cells = _cells_up_to_the_run(facts)
        self.texts = _user_files() | self.cells  # by name: the files, and then the cells in the order that they ran

    @cached_property
    def calls(self) -> list[CallSite]:
        calls: list[CallSite] = []
        for file, source in self.texts.items():
            try:
                statements = ast.parse(source).body
            except (SyntaxError, ValueError):
                continue
            for statement in statements:
                calls.extend(_calls_in(file, source, statement, statement, ""))
        return calls

    def latest_call(self, pattern: str) -> CallSite | None:
        """Return the last call whose whole name matches this regular expression."""
        return next((call for call in reversed(self.calls) if re.fullmatch(pattern, call.name)), None)

    def statement_at(self, place: Location) -> Snippet | None:
        """Return the whole statement of the call on a line, if it can be replaced by itself."""
        if place.file not in self.texts:
            return Snippet(place.source, place) if _is_simple_statement(place.source) else None
        for call in reversed(self.calls):  # so a block's body comes before its header
            if call.file == place.file and call.node.lineno <= place.line <= (call.node.end_lineno or 0):
                return call.whole_statement()
        return None

    @cached_property
    def loader_call(self) -> CallSite | None:
        """The call that made the training loader: known if a rerun ran it, and otherwise the latest likely one."""
        calls = [call for call in self.calls if call.name.endswith("Loader") and (call.node.args or call.node.keywords)]
        best = max(reversed(calls), key=self._evidence, default=None)
        if best is None:
            return None
        evidence = self._evidence(best)
        # A library may have made the loader, and the user's only call be for some other one.
        return best if evidence.ran_there or evidence.assigns_its_name or evidence.size_fits else None

    def _evidence(self, call: CallSite) -> _LoaderEvidence:
        made_at = self.facts.made_at
        lines = range(call.node.lineno, (call.node.end_lineno or 0) + 1)
        ran_there = made_at is not None and made_at.file == call.file and made_at.line in lines

        targets = [ast.unparse(target) for target in getattr(call.statement, "targets", ())]
        patterns = [rf"\(?(\w+, )*{re.escape(name)}\b" for name in self.facts.loader_names]
        assigns_its_name = any(re.match(pattern, target) for pattern in patterns for target in targets)

        loader = main_loader(self.record)
        written = [keyword.value for keyword in call.node.keywords if keyword.arg == "batch_size"]
        sizes = [node.value for node in written + call.node.args[1:2] if isinstance(node, ast.Constant)]
        size_fits = not sizes or (loader.batch_size if loader else None) in sizes

        words = f"{call.function} {ast.unparse(call.node)} {targets}"
        looks_like_training = re.search("train|shuffle=True", words) is not None
        return _LoaderEvidence(ran_there, assigns_its_name, size_fits, looks_like_training, call.file in self.cells)


def _is_simple_statement(line: str) -> bool:
    try:
        statements = ast.parse(line).body
    except SyntaxError:
        return False
    return len(statements) == 1 and not hasattr(statements[0], "body")


def _calls_in(file: str, source: str, node: ast.AST, statement: ast.stmt, function: str) -> Iterator[CallSite]:
    if isinstance(node, ast.stmt):
        statement = node
    if isinstance(node, ast.FunctionDef):
        function = node.name
    if isinstance(node, ast.Call):
        yield CallSite(file, source, statement, node, function)
    for child in ast.iter_child_nodes(node):
        yield from _calls_in(file, source, child, statement, function)


def _user_files() -> dict[str, str]:
    """Return the source of the user's imported files that may make a loader or a trainer, by path."""
    found = {}
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and path.endswith(".py") and is_users(name):
            text = "".join(linecache.getlines(path))
            if "Loader" in text or "Train" in text:
                found[path] = text
    return found


def _cells_up_to_the_run(facts: Facts) -> dict[str, str]:
    """Return the cells in the order that they ran, without those after the profiled one."""
    names = sorted(facts.cells, key=lambda name: int(re.sub(r"\D", "", name) or 0))
    profiled = [index for index, name in enumerate(names) if facts.cells[name].strip() == facts.source.strip()]
    if profiled:
        names = names[: profiled[-1] + 1]
    return {name: facts.cells[name] for name in names}
