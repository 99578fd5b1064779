"""Leading the report of a failed run with its exception, which matters more than its speed.

This is no rule, since programs rely on `Run.findings` to describe the loop however the run ended.
"""

from __future__ import annotations

from collections.abc import Sequence

from nbgpudiag.diagnose.memory_cause import ran_out
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Finding
from nbgpudiag.record.vocabulary import INCONCLUSIVE_KINDS, FindingKind

MAX_TITLE_CHARS = 240  # three lines of the panel; the traceback has the rest


def lead_with_error(record: Record, findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """Return the findings to show. A lack of GPU memory has a rule of its own, whose finding leads already."""
    if record.outcome != "failed" or ran_out(record):
        return tuple(findings)
    conclusive = [finding for finding in findings if finding.id not in INCONCLUSIVE_KINDS]
    return (_describe_error(record), *conclusive)


def _describe_error(record: Record) -> Finding:
    title = " ".join((record.error or "The run ended in an error").split())
    if len(title) > MAX_TITLE_CHARS:
        title = title[: MAX_TITLE_CHARS - 1] + "…"
    steps = sum(span.steps for span in record.spans)
    when = f"in or after step {steps:,}" if steps else "before the first step"
    evidence = f"This error ended the run {when}."

    # A job's record is a typical rank's, whose line need not be that of the rank that failed first.
    if any(rank.outcome in ("failed", "lost") for rank in record.ranks):
        return Finding(FindingKind.ERROR, title, evidence, "See that rank's log, and the table of ranks.")
    location = record.failure.location if record.failure else None
    return Finding(FindingKind.ERROR, title, evidence, "Fix the error, and run again.", location=location)
