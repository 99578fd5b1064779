"""The calls in the user's code, and how to give one other arguments."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nbgpudiag.frameworks.framework import Arguments
from nbgpudiag.whatif.editing.document import Document, Rewrite, Splice, called_name, is_compound, last_line

_COMMENT = re.compile(rb"#[^\n]*")  # only between arguments, where there are no strings


@dataclass(frozen=True)
class CallSite:
    """One call in the user's code."""

    document: Document
    statement: ast.stmt  # the innermost one around the call
    node: ast.Call

    @property
    def name(self) -> str:
        return called_name(self.node)

    def argument(self, name: str, position: int | None = None) -> ast.expr | None:
        """Return what is written for a parameter, by its keyword or at its position."""
        for keyword in self.node.keywords:
            if keyword.arg == name:
                return keyword.value
        known = list(itertools.takewhile(lambda node: not isinstance(node, ast.Starred), self.node.args))
        return known[position] if position is not None and position < len(known) else None

    def edited(self, arguments: Arguments, positions: Mapping[str, int] | None = None) -> Rewrite:
        """Give the call these arguments. `positions` has the index of those that may have been passed by position.

        The rewrite covers the call's whole statement, but of a loop or a block only the call's own lines.
        """
        splices: list[Splice] = []
        added = {}
        for key, value in arguments.items():
            written = self.argument(key, (positions or {}).get(key))
            if value is None:
                splices += [self._removal(word) for word in self.node.keywords if word.arg == key]
            elif written:
                splices += self.document.replacing(written, value).splices
            else:
                added[key] = value
        unpacked = [keyword for keyword in self.node.keywords if keyword.arg is None]
        if added and unpacked:
            splices += self._merge_into(unpacked, added)
        elif added:
            splices += self._addition([f"{key}={value}" for key, value in added.items()])
        shown = self.node if is_compound(self.statement) else self.statement
        return Rewrite(self.document, shown.lineno, last_line(shown), tuple(splices))

    def _merge_into(self, unpacked: list[ast.keyword], arguments: Mapping[str, str]) -> list[Splice]:
        """A mapping passed with `**` may hold the same keys, and a keyword that is given twice is an error."""
        entries = [f"**{self._operand(keyword.value)}" for keyword in unpacked]
        entries += [f'"{key}": {value}' for key, value in arguments.items()]
        first, *others = unpacked
        merging = self.document.replacing(first.value, "{" + ", ".join(entries) + "}")
        return [*merging.splices, *map(self._removal, others)]

    def _operand(self, node: ast.expr) -> str:
        is_atom = isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.Dict)
        return self.document.segment(node) if is_atom else f"({self.document.segment(node)})"

    def _removal(self, keyword: ast.keyword) -> Splice:
        """Remove an argument together with the comma before it, or for a first argument the one after it."""
        start = self.document.start(keyword)
        end = self.document.end(keyword)
        earlier = [one for one in map(self.document.end, self._arguments()) if one <= start]
        if earlier:
            return Splice(max(earlier) + self._between(max(earlier), start).index(b","), end, "")
        following = self._between(end, self.document.end(self.node))
        return Splice(start, end + following.find(b",") + 1, "")

    def _addition(self, texts: list[str]) -> list[Splice]:
        document = self.document
        closing = document.end(self.node) - 1
        if not self._arguments():
            return [Splice(closing, closing, ", ".join(texts))]
        last = max(self._arguments(), key=document.end)
        if document.end(last) > closing:  # a generator that shares the call's brackets
            opening = document.start(last)
            return [Splice(opening, opening, "("), Splice(closing, closing, f"), {', '.join(texts)}")]
        rest = self._between(document.end(last), closing)
        if document.begins_line(last) and b"," in rest.partition(b"\n")[0] and b"\n" in rest and b")" not in rest:
            next_line = document.line_start(last_line(last) + 1)  # one argument to a line
            lines = [f"{document.indentation(last.lineno)}{text},\n" for text in texts]
            return [Splice(next_line, next_line, "".join(lines))]
        end = document.end(last) + rest.rfind(b")") + 1  # the argument may stand in brackets of its own
        return [Splice(end, end, f", {', '.join(texts)}")]

    def _arguments(self) -> list[ast.expr | ast.keyword]:
        return [*self.node.args, *self.node.keywords]

    def _between(self, start: int, end: int) -> bytes:
        """Return the punctuation in a range outside all arguments, with spaces for its comments."""
        return _COMMENT.sub(lambda comment: b" " * len(comment[0]), self.document.data[start:end])


def calls_in(document: Document) -> Iterator[CallSite]:
    """Yield the document's calls in the order that they are written, outer ones first."""

    def within(node: ast.AST, statement: ast.stmt) -> Iterator[CallSite]:
        if isinstance(node, ast.Call):
            yield CallSite(document, statement, node)
        for child in ast.iter_child_nodes(node):
            yield from within(child, child if isinstance(child, ast.stmt) else statement)

    for statement in document.tree.body:
        yield from within(statement, statement)
