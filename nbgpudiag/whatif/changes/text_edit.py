"""Any edit of the user's own: one text for another, in the cell or in code that it runs."""

from __future__ import annotations

import itertools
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
        return ", ".join(f"{_short(old)} → {_short(new)}" for old, new in value.items())

    def caution(self, value: dict[str, str], record: Record) -> str:
        return "Check that the edit computes what you mean."

    def code(self, value: dict[str, str], sources: Sources) -> Code:
        """Raises ValueError for text that is missing, is in several places, or overlaps another."""
        rewrites = [_find(old, new, sources) for old, new in value.items()]
        spans = sorted((one.document.name, one.splices[0].start, one.splices[0].end) for one in rewrites)
        for (name, _, end), (next_name, start, _) in itertools.pairwise(spans):
            if name == next_name and start < end:
                raise ValueError(f"Two of the texts to edit overlap, in {name}. Join them into one.")
        return rewrites


def _short(text: str) -> str:
    line = " ".join(text.split())
    return repr(line if len(line) <= LONGEST_TEXT else f"{line[: LONGEST_TEXT - 1]}…")


def _find(old: str, new: str, sources: Sources) -> Rewrite:
    """Look in the profiled cell, and only if it lacks the text, in the files and in what is left of earlier cells."""
    *others, cell = sources.documents.values()
    found = _occurrences(cell, old, new)
    if not found:
        elsewhere = [rewrite for document in others for rewrite in _occurrences(document, old, new)]
        found = [one for one in elsewhere if sources.history.is_current(one.document.name, one.first)]
    if not found:
        raise ValueError(f"The text {_short(old)} is not in the cell, nor in your code that ran before it.")
    if len(found) > 1:
        places = "; ".join(f"{one.document.name}, line {one.first}" for one in found[:MOST_PLACES])
        raise ValueError(
            f"The text {_short(old)} is in {len(found)} places ({places}). Give more of what is around it."
        )
    return found[0]


def _occurrences(document: Document, old: str, new: str) -> list[Rewrite]:
    rewrites = []
    for match in re.finditer(re.escape(old.encode()), document.data):
        first = document.data.count(b"\n", 0, match.start()) + 1
        # A text that ends with a line break joins the next line to what replaces it.
        last = min(first + old.count("\n"), len(document.data.splitlines()))
        if ".run_cell_magic(" not in document.line(first):  # IPython's translation of a magic quotes the whole cell
            rewrites.append(Rewrite(document, first, last, (Splice(match.start(), match.end(), new),)))
    return rewrites
