"""A cell's or file's text with its syntax tree, and rewrites of it that leave all else as the user wrote it."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from nbgpudiag.record.model import Location
from nbgpudiag.record.results import Edit
from nbgpudiag.runtime import source_copy

Node = ast.expr | ast.stmt | ast.keyword
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
MAGIC = "get_ipython()"  # IPython turns magics and `!` lines into calls of this, so those are not as the user typed


@dataclass(frozen=True)
class Splice:
    """A replacement for a range of a text. Offsets are in UTF-8 bytes, as `ast` counts them."""

    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Rewrite:
    """Splices within the lines `first` to `last` of a document."""

    document: Document
    first: int
    last: int
    splices: tuple[Splice, ...]


class Document:
    """The source of one cell or file. `name` is such as "Cell 7", or a path. Lines count from 1."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text

    @cached_property
    def data(self) -> bytes:
        return self.text.encode(errors="replace")

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.data.splitlines(keepends=True)))]

    @cached_property
    def tree(self) -> ast.Module:
        """Empty if the text is not valid Python, as for a cell that failed."""
        try:
            return source_copy.parse(self.text)
        except (SyntaxError, ValueError):
            return ast.Module([], type_ignores=[])

    def line_start(self, line: int) -> int:
        return self._line_starts[line - 1]

    def line(self, number: int) -> str:
        """Return a line without its line break."""
        return self.data[self.line_start(number) : self.line_start(number + 1)].decode().rstrip("\r\n")

    def indentation(self, line: int) -> str:
        text = self.line(line)
        return text.removesuffix(text.lstrip())

    def start(self, node: Node) -> int:
        return self.line_start(node.lineno) + node.col_offset

    def end(self, node: Node) -> int:
        return self.line_start(last_line(node)) + (node.end_col_offset or 0)

    def segment(self, node: Node) -> str:
        return self.data[self.start(node) : self.end(node)].decode()

    def begins_line(self, node: Node) -> bool:
        """Whether only indentation stands before the node."""
        return not self.data[self.line_start(node.lineno) : self.start(node)].strip()

    def blocks(self) -> Iterator[list[ast.stmt]]:
        """Yield each run of sibling statements, outer ones before those within them."""
        for node in ast.walk(self.tree):
            for _, value in ast.iter_fields(node):
                if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                    yield value

    def statements_on(self, line: int) -> tuple[list[ast.stmt], list[ast.stmt]]:
        """Return the innermost block that covers a line, and those of its statements that do."""
        found: tuple[list[ast.stmt], list[ast.stmt]] = ([], [])
        for block in self.blocks():
            if covering := [statement for statement in block if covers(statement, line)]:
                found = block, covering
        return found

    def replacing(self, node: Node, text: str) -> Rewrite:
        return Rewrite(self, node.lineno, last_line(node), (Splice(self.start(node), self.end(node), text),))

    def inserting_before(self, statement: ast.stmt, line: str) -> Rewrite:
        """Put a line above a top-level statement."""
        first = first_line(statement)
        start = self.line_start(first)
        return Rewrite(self, first, first, (Splice(start, start, f"{line}\n"),))

    def edit(self, first: int, last: int, splices: Iterable[Splice]) -> Edit:
        """Return the edit that makes the splices in these lines."""
        origin = self.line_start(first)
        old = self.data[origin : self.line_start(last + 1)].removesuffix(b"\n")
        new = spliced(old, origin, splices)
        return Edit(Location(self.name, first, self.line(first).strip()), old.decode(), new.decode(errors="replace"))


def spliced(part: bytes, origin: int, splices: Iterable[Splice]) -> bytes:
    """Make the splices in the part of a text that begins at the offset `origin`.

    Of two insertions at one offset, the later one ends up in front.
    """
    for splice in sorted(splices, key=lambda one: (one.start, one.end), reverse=True):
        part = part[: splice.start - origin] + splice.text.encode() + part[splice.end - origin :]
    return part


def first_line(statement: ast.stmt) -> int:
    """Return the line on which a statement begins, which may be a decorator's."""
    return min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())])


def last_line(node: Node) -> int:
    return node.end_lineno or node.lineno


def covers(node: Node, line: int) -> bool:
    return node.lineno <= line <= last_line(node)


def is_compound(statement: ast.stmt) -> bool:
    return hasattr(statement, "body") or isinstance(statement, ast.Match)


def called_name(call: ast.Call) -> str:
    """Return the last part of the called name: "DataLoader" for `data.DataLoader(...)`."""
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def called_names(node: ast.AST) -> set[str]:
    """Return the `called_name` of every call within a node."""
    return {called_name(call) for call in ast.walk(node) if isinstance(call, ast.Call)}


def merged(rewrites: Iterable[Rewrite]) -> list[Edit]:
    """Return one edit for each group of rewrites that share lines, document by document and in the order of lines."""
    by_document: dict[Document, list[Rewrite]] = {}
    for rewrite in rewrites:
        by_document.setdefault(rewrite.document, []).append(rewrite)
    edits = []
    for document, own in by_document.items():
        ranges: list[list[int]] = []
        for rewrite in sorted(own, key=lambda one: one.first):
            if ranges and rewrite.first <= ranges[-1][1]:
                ranges[-1][1] = max(ranges[-1][1], rewrite.last)
            else:
                ranges.append([rewrite.first, rewrite.last])
        for first, last in ranges:
            splices = [splice for rewrite in own if first <= rewrite.first <= last for splice in rewrite.splices]
            edits.append(document.edit(first, last, splices))
    return [edit for edit in edits if edit.new != edit.old]
