"""A statement for the user to edit by hand, and the value for `what_if(edit=...)` that their text stands for."""

from __future__ import annotations

import ast
import io
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from nbgpudiag.whatif.changes.text_edit import find_text
from nbgpudiag.whatif.editing.document import MAGIC, Document, last_line
from nbgpudiag.whatif.source_edit import Sources


@dataclass(frozen=True)
class BlamedStatement:
    """The whole lines `first` to `last` of a cell or file. It holds none of the user's objects."""

    document: Document
    first: int
    last: int

    @property
    def place(self) -> str:
        lines = f"line {self.first}" if self.first == self.last else f"lines {self.first} to {self.last}"
        return f"{self.document.name}, {lines}"

    @property
    def text(self) -> str:
        """The statement without the indentation of its block."""
        return _with_margin(self._lines(self.first, self.last), "")

    def edit_to(self, typed: str, sources: Sources) -> dict[str, str]:
        """Return the edit that puts `typed` in the statement's place. No text at all removes the statement.

        Raises ValueError, with a message for the user, if there is nothing to measure.
        """
        name = self.document.name
        if sources.texts.get(name) != self.document.text:
            raise ValueError(f"{name} has changed since it was profiled. Run the cell again.")
        if all(line.lstrip().startswith("#") for line in typed.split("\n") if line.strip()):
            typed = f"{typed.strip()}\npass"  # a block must not be left empty
        new = _with_margin(typed.rstrip(), self.document.indentation(self.first)).lstrip("\n")
        self._check(new, skipped_lines=typed.removesuffix(typed.lstrip()).count("\n"))
        for first, last in self._surroundings():
            old = self._lines(first, last)
            edited = self._with(new, first, last)
            with suppress(ValueError):  # the text is in several places
                found = find_text(old, edited, sources)
                if found.document.name == name and first <= found.first <= last:
                    return {old: edited}
        raise ValueError(f"{self.place} has been replaced by a later cell, or is repeated in one. Run the cell again.")

    def _check(self, new: str, skipped_lines: int) -> None:
        whole = self._with(new, 1, self._line_count)
        try:
            compile(whole, self.document.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        except SyntaxError as error:
            line = (error.lineno or 0) - self.first + 1
            where = f"Line {line + skipped_lines} of your edit" if 1 <= line <= new.count("\n") + 1 else "Your edit"
            problem = error.msg.partition(" (detected at line")[0]  # that would be a line of the whole cell
            raise ValueError(f"{where} is not valid Python: {problem.rstrip('.?')}.") from None
        if ast.dump(ast.parse(whole)) == ast.dump(self.document.tree):
            raise ValueError("The code in the box is unchanged. Edit it first.")

    def _surroundings(self) -> Iterator[tuple[int, int]]:
        """Yield the statement's first and last line, and then ever more lines around it, up to the whole text."""
        margin = 0
        while True:
            first = max(1, self.first - margin)
            last = min(self._line_count, self.last + margin)
            yield first, last
            if (first, last) == (1, self._line_count):
                return
            margin = 2 * margin + 1

    @property
    def _line_count(self) -> int:
        return len(self.document.data.splitlines())

    def _lines(self, first: int, last: int) -> str:
        return "\n".join(map(self.document.line, range(first, last + 1)))

    def _with(self, new: str, first: int, last: int) -> str:
        """Return these lines, with `new` in the statement's place."""
        above = map(self.document.line, range(first, self.first))
        below = map(self.document.line, range(self.last + 1, last + 1))
        return "\n".join([*above, new, *below])


def blamed_statement(sources: Sources) -> BlamedStatement | None:
    """Return the statement of the first finding that blames a line which can be edited.

    For the line that begins a loop or a block, that is all of it.
    """
    for finding in sources.facts.findings:
        location = finding.location
        if location is None or location.file not in sources.documents:
            continue
        document = sources.documents[location.file]
        _, statements = document.statements_on(location.line)
        if statements:
            blamed = BlamedStatement(document, statements[0].lineno, last_line(statements[-1]))
            if MAGIC not in blamed.text:
                return blamed
    return None


def _with_margin(code: str, margin: str) -> str:
    """Shift code so that its first statement has this indentation. What is within a string stays as it is."""
    lines = code.split("\n")
    first = next((line for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
    old_margin = first.removesuffix(first.lstrip())
    in_strings = _lines_begun_in_strings(code)
    shifted = []
    for number, line in enumerate(lines, start=1):
        if number in in_strings:
            shifted.append(line)
        else:
            shifted.append(margin + line.removeprefix(old_margin) if line.strip() else "")
    return "\n".join(shifted)


def _lines_begun_in_strings(code: str) -> set[int]:
    numbers: set[int] = set()
    with suppress(tokenize.TokenError, SyntaxError):  # compiling reports those
        for token in tokenize.generate_tokens(io.StringIO(code).readline):
            numbers.update(range(token.start[0] + 1, token.end[0] + 1))
    return numbers
