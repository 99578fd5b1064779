"""What a run's "Try an edit" box holds, and measuring the text that was typed into it."""

from __future__ import annotations

from functools import partial

from nbgpudiag.present.edit_box import EditOffer
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.run import Run
from nbgpudiag.whatif.offers import refusal, sandbox_cautions
from nbgpudiag.whatif.source_edit import Facts, Sources
from nbgpudiag.whatif.start import Start
from nbgpudiag.whatif.typed_edit import BlamedStatement, blamed_statement


def find_statement(run: Run) -> BlamedStatement | None:
    """The statement to fill the box with, if a finding blames one."""
    if run.start is None or not any(finding.location for finding in run.report.findings):
        return None
    return blamed_statement(_sources(run, run.start))


def build_edit_offer(run: Run, statement: BlamedStatement | None) -> EditOffer | None:
    """None without a statement, or if the cell cannot be rerun. The buttons then say why."""
    start = run.start
    if statement is None or start is None or refusal(run.record, start, {}):
        return None
    caution = " ".join(sandbox_cautions(run.record, start))
    return EditOffer(statement.place, statement.text, caution, partial(_measure, run, start, statement))


def _measure(run: Run, start: Start, statement: BlamedStatement, typed: str) -> object:
    """Return the experiment, or a message that says why nothing was run."""
    try:
        edit = statement.edit_to(typed, _sources(run, start))
    except ValueError as error:
        return f"Nothing was run. {error}"
    blaming = next(finding for finding in run.report.findings if finding.location)
    if blaming.id == FindingKind.MEMORY_GROWTH:
        return run.what_if(edit=edit, measure="memory")
    return run.what_if(edit=edit)


def _sources(run: Run, start: Start) -> Sources:
    return Sources(Facts.of(run.report, start))
