"""Making a button of a proposal or a ceiling, whose value is text that names its place without doubt."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nbgpudiag.whatif.changes.base import Button, Change
from nbgpudiag.whatif.changes.ceiling import Ceiling, made_free
from nbgpudiag.whatif.changes.text_edit import TextEdit, find_text
from nbgpudiag.whatif.editing.document import MAGIC, Document, Splice, spliced
from nbgpudiag.whatif.proposals.blamed import Place
from nbgpudiag.whatif.proposals.safe_edits import Proposal
from nbgpudiag.whatif.source_edit import Sources

NO_BUTTON = "No what-if"
POSITION = 0  # under More, they come before the general what-ifs
MOST_CONTEXT_LINES = 8  # added to a text to tell it from its copies; more would be a whole repeated block

NO_LINE = "The time is not in a statement of yours that could be left out."


class LineButton(NamedTuple):
    """A button and its change. A `useless` one has no value, and only says why a finding has none."""

    change: Change
    button: Button


def no_button(reason: str) -> LineButton:
    """Return the disabled button that says why a finding has no what-if."""
    return LineButton(TextEdit(), Button(NO_BUTTON, None, POSITION, useless=reason))


def edit_button(proposal: Proposal | None, sources: Sources) -> LineButton | None:
    """Return the button that tries a proposal. None without one, or if no text names its place alone."""
    if proposal is None:
        return None
    edit = _as_text_edit(proposal.document, proposal.splices, sources)
    if edit is None:
        return None
    line = proposal.document.data.count(b"\n", 0, max(splice.start for splice in proposal.splices)) + 1
    detail = f"{Path(proposal.document.name).name}, line {line}"
    return LineButton(TextEdit(), Button(proposal.name, edit, POSITION, detail=detail, caution=proposal.caution))


def ceiling_button(place: Place, sources: Sources) -> LineButton:
    """Return the button that measures the loop with a statement at no cost, or says that it cannot."""
    document = place.document
    statement = place.statement
    header = getattr(statement, "iter", None) or getattr(statement, "test", None) or statement
    span = _unambiguous(document, document.start(statement), document.end(header), sources, may_begin_earlier=False)
    if span is None or made_free(document, statement) is None:
        return no_button(NO_LINE)
    start, end = span
    detail = f"{Path(document.name).name}, line {statement.lineno} at no cost"
    return LineButton(Ceiling(), Button("Ceiling", document.data[start:end].decode(), POSITION, detail=detail))


def _as_text_edit(document: Document, splices: Sequence[Splice], sources: Sources) -> dict[str, str] | None:
    """Return splices as the value of `what_if(edit=...)`, or None if no text names their place alone."""
    first = min(splice.start for splice in splices)
    last = max(splice.end for splice in splices)
    line_start = document.data.rfind(b"\n", 0, first) + 1
    first -= len(document.data[line_start:first].lstrip())  # whole lines say more in a label
    if not document.data[first:last].endswith(b"\n"):
        last += len(document.data[last:].partition(b"\n")[0].partition(b"#")[0].rstrip())
    span = _unambiguous(document, first, last, sources, may_begin_earlier=True)
    if span is None:
        return None
    start, end = span
    old = document.data[start:end]
    new = spliced(old, start, splices)
    return {old.decode(): new.decode()} if new != old else None


def _unambiguous(
    document: Document, start: int, end: int, sources: Sources, *, may_begin_earlier: bool
) -> tuple[int, int] | None:
    """Widen a range line by line, until a search for its text finds this place and no other."""
    data = document.data
    for _ in range(MOST_CONTEXT_LINES):
        text = data[start:end].decode()
        if MAGIC in text:
            return None
        try:
            found = find_text(text, "", sources)
            if found.document is document and found.splices[0].start == start:
                return start, end
        except ValueError:
            pass
        line_end = data.find(b"\n", end + 1)
        end = line_end if line_end >= 0 else len(data)
        if may_begin_earlier:
            start = data.rfind(b"\n", 0, max(0, start - 1)) + 1
    return None
