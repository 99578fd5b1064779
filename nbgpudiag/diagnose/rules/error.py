"""`error`: the run ended in an exception, which matters more than its speed."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.results import Finding
from nbgpudiag.record.vocabulary import FindingKind

MAX_TITLE_CHARS = 240  # three lines of the panel; the traceback has the rest


def error(context: Context) -> Finding | None:
    """Report the exception with the line that raised it. A lack of GPU memory has a rule of its own."""
    record = context.record
    failure = record.failure
    if record.outcome != "failed" or (failure and failure.out_of_memory):
        return None
    title = " ".join((record.error or "The run ended in an error").split())
    if len(title) > MAX_TITLE_CHARS:
        title = title[: MAX_TITLE_CHARS - 1] + "…"
    steps = sum(span.steps for span in record.spans)
    when = f"in or after step {steps:,}" if steps else "before the first step"
    is_own_error = not record.ranks  # a job's record is a typical rank's, and another rank may have failed first
    return Finding(
        FindingKind.ERROR,
        title=title,
        evidence=f"This error ended the run {when}.",
        advice="Fix the error, and run again." if is_own_error else "See that rank's log, and the table of ranks.",
        location=failure.location if failure and is_own_error else None,
    )
