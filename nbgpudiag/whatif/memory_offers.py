"""The buttons for memory that grows or is held in vain: an edit of the line, its ceiling, or why there is none."""

from __future__ import annotations

from pathlib import Path

from nbgpudiag.diagnose.memory_cause import MemoryCause, find_cause
from nbgpudiag.diagnose.memory_forecast import Holder
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Finding, Report
from nbgpudiag.whatif.changes.base import Button
from nbgpudiag.whatif.changes.ceiling import KEEPS, Ceiling
from nbgpudiag.whatif.changes.text_edit import find_text
from nbgpudiag.whatif.changes.workers import NumWorkers
from nbgpudiag.whatif.editing.kept_value import KeptValue, kept_by
from nbgpudiag.whatif.growth_levels import find_leak
from nbgpudiag.whatif.proposals import memory_edits
from nbgpudiag.whatif.proposals.blamed import Place, UserCode
from nbgpudiag.whatif.proposals.buttons import POSITION, LineButton, edit_button, no_button
from nbgpudiag.whatif.source_edit import Facts, Sources
from nbgpudiag.whatif.start import Start

_NO_LINE = "No line of yours was found that adds to a list, a dict or a sum."
_IS_TRAINED = "A backward pass may need what this line keeps."
_MAY_NEED_GRADIENTS = "This call of the model may need gradients elsewhere, so only you can put it under no_grad."


def button_for(finding: Finding, report: Report, start: Start) -> LineButton:
    """Answer `memory-growth`, or `out-of-memory` if its cause is growth or an evaluation's graph."""
    record = report.record
    leak = find_leak(record)
    if leak and leak.holder is Holder.WORKERS_COPIES:
        return _no_workers(record)
    code = UserCode(Sources(Facts.of(report, start)))
    place = code.place_at(finding.location) if finding.location else None
    if find_cause(record) == MemoryCause.EVALUATION_GRAPH:
        proposal = memory_edits.evaluated_without_gradients(place, code) if place else None
        return edit_button(proposal, code.sources) or no_button(_MAY_NEED_GRADIENTS)
    kept = kept_by(place.statement) if place else None
    if place is None or kept is None:
        return no_button(_NO_LINE)
    if memory_edits.feeds_backward(place, code):
        return no_button(_IS_TRAINED)
    proposal = None
    if leak and leak.holder is Holder.BATCHES:
        proposal = memory_edits.cloned(place, kept)
    elif _holds_graphs(kept, finding, record):
        proposal = memory_edits.detached(place, kept)
    return edit_button(proposal, code.sources) or _ceiling(place, code)


def _no_workers(record: Record) -> LineButton:
    """A rerun needs about as much host memory as the kernel holds."""
    memory = record.host_memory
    if memory and memory.readings and memory.readings[-1].own_bytes > memory.room.free_bytes:
        return no_button("A rerun needs a copy of the data set too, and host memory has no room for one.")
    caution = "Loading may be slower: time that with what_if(num_workers=0)."
    return LineButton(NumWorkers(), Button("Without workers", 0, POSITION, caution=caution))


def _holds_graphs(kept: KeptValue, finding: Finding, record: Record) -> bool:
    """Whether most of what grows is autograd's. Only the GPU's memory is counted by owner."""
    names = {clue.name for clue in record.clues if clue.kind == "grows" and clue.location == finding.location}
    owners = [owner for owner in record.memory.owners if owner.name in names] if record.memory else []
    if not owners:
        return kept.is_sum
    return any(owner.graph_bytes > owner.bytes / 2 for owner in owners)


def _ceiling(place: Place, code: UserCode) -> LineButton:
    document = place.document
    statement = place.statement
    text = document.segment(statement)
    try:
        is_this_one = find_text(text, text, code.sources).document is document
    except ValueError:
        is_this_one = False
    if not is_this_one:
        return no_button("The same statement is in several places, so a rerun cannot tell which to change.")
    detail = f"{Path(document.name).name}, line {statement.lineno} keeps nothing new"
    return LineButton(Ceiling(), Button("Ceiling", {KEEPS: text}, POSITION, detail=detail))
