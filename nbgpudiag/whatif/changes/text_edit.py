"""Any edit of the user's own: one text for another, in the cell or in code that it runs."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping
from typing import Any

from nbgpudiag.record.model import Record
from nbgpudiag.whatif.changes.base import Change
from nbgpudiag.whatif.editing.document import Document, Rewrite, Splice
from nbgpudiag.whatif.source_edit import Code, Sources

LONGEST_TEXT = 30  # characters of each side in a label, so that it fits on a line
MOST_PLACES = 4  # that an error lists


class TextEdit(Change):
    key = "edit"
    modelled = False
    edits_source = True
    may_resize_batches = True

    def check(self, value: Any) -> dict[str, str]:
        pairs = list(value.items()) if isinstance(value, Mapping) else []
        are_texts = all(isinstance(old, str) and isinstance(new, str) for old, new in pairs)
        if not pairs or not are_texts or not all(old.strip() and old != new for old, new in pairs):
            raise self.invalid(value, "a dict from your text to another, such as {'loss.item()': 'loss.detach()'}")
        return dict(pairs)

    def label(self, value: dict[str, str], record: Record) -> str:
        return ", ".join(_describe(old, new) for old, new in value.items())

    def caution(self, value: dict[str, str], record: Record) -> str:
        return "Check that the edit computes what you mean."

    def code(self, value: dict[str, str], sources: Sources) -> Code:
        """Raises ValueError for text that is missing, is in several places, or overlaps another."""
        rewrites = [find_text(old, new, sources) for old, new in value.items()]
        spans = sorted((one.document.name, one.splices[0].start, one.splices[0].end) for one in rewrites)
        for (name, _, end), (next_name, start, _) in itertools.pairwise(spans):
            if name == next_name and start < end:
                raise ValueError(f"Two of the texts to edit overlap, in {name}. Join them into one.")
        return rewrites


def _describe(old: str, new: str) -> str:
    """Show both sides of an edit. Of long texts that begin alike, show the part where they start to differ."""
    _, old, new = _without_shared_lines(old, new)
    old, new = (" ".join(text.split()) for text in (old, new))
    shared = os.path.commonprefix([old, new])  # noqa: RUF071 (these are no paths)
    if max(len(old), len(new)) > LONGEST_TEXT and len(shared) > LONGEST_TEXT // 2:
        skipped = len(re.sub(r"\w*[^\w\s]*\s?\w*$", "", shared))  # keeps a word before the difference
        if skipped:
            old, new = f"…{old[skipped:]}", f"…{new[skipped:]}"
    return f"{shortened(old)} → {shortened(new)}"


def _without_shared_lines(old: str, new: str) -> tuple[str, str, str]:
    """Drop the first and last lines that only say where an edit is. Returns the first ones, and the rest of each text.

    Each text keeps a line that is not blank.
    """
    old_lines = old.split("\n")
    new_lines = new.split("\n")

    def can_drop(shared: int, rest: slice) -> bool:
        keeps_code = all("".join(lines[rest]).strip() for lines in (old_lines, new_lines))
        return keeps_code and old_lines[shared] == new_lines[shared]

    while can_drop(-1, slice(-1)):
        del old_lines[-1], new_lines[-1]
    above = ""
    while can_drop(0, slice(1, None)):
        above += f"{old_lines[0]}\n"
        del old_lines[0], new_lines[0]
    return above, "\n".join(old_lines), "\n".join(new_lines)


def shortened(text: str) -> str:
    line = " ".join(text.split())
    return repr(line if len(line) <= LONGEST_TEXT else f"{line[: LONGEST_TEXT - 1]}…")


def find_text(old: str, new: str, sources: Sources) -> Rewrite:
    """Look in the profiled cell, and only if it lacks the text, in the files and in what is left of earlier cells."""
    *others, cell = sources.documents.values()
    found = _occurrences(cell, old, new)
    if not found:
        elsewhere = [rewrite for document in others for rewrite in _occurrences(document, old, new)]
        found = [one for one in elsewhere if sources.history.is_current(one.document.name, one.first)]
    if not found:
        raise ValueError(f"The text {shortened(old)} is not in the cell, nor in your code that ran before it.")
    if len(found) > 1:
        places = "; ".join(f"{one.document.name}, line {one.first}" for one in found[:MOST_PLACES])
        raise ValueError(
            f"The text {shortened(old)} is in {len(found)} places ({places}). Give more of what is around it."
        )
    return found[0]


def _occurrences(document: Document, old: str, new: str) -> list[Rewrite]:
    above, replaced, replacement = _without_shared_lines(old, new)
    rewrites = []
    for match in re.finditer(re.escape(old.encode()), document.data):
        start = match.start() + len(above.encode())
        splice = Splice(start, start + len(replaced.encode()), replacement)
        first = document.data.count(b"\n", 0, start) + 1
        # A text that ends with a line break joins the next line to what replaces it.
        last = min(first + replaced.count("\n"), len(document.data.splitlines()))
        if ".run_cell_magic(" not in document.line(first):  # IPython's translation of a magic quotes the whole cell
            rewrites.append(Rewrite(document, first, last, (splice,)))
    return rewrites
