"""`unexplained`: computation is not the loop's limit, and no other rule names a cause."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.health import computing_share, is_mostly_computing
from nbgpudiag.diagnose.samples import LineSeconds, sum_by_line
from nbgpudiag.diagnose.wording import displayed_busy_share
from nbgpudiag.record.model import COMPUTE_PHASES, PHASES
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import duration, percent
from nbgpudiag.record.vocabulary import FindingKind

MAX_NAMED = 3  # phases, and lines, so that each list stays one short sentence


def unexplained(context: Context) -> Finding | None:
    """Say what is known of a loop that cannot be called healthy: its largest phases and lines."""
    if is_mostly_computing(context):
        return None
    computing = computing_share(context)
    if context.record.on_gpu:
        symptom = f"The GPU is busy only {percent(displayed_busy_share(context))} of the loop's time"
    else:
        symptom = f"Only {percent(computing)} of the loop's time is the model's computation"
    lines = _largest_lines_outside_model(context)
    return Finding(
        FindingKind.UNEXPLAINED,
        title=f"{symptom}, and no single cause was found",
        evidence=_describe_phases(context) + _describe_lines(context, lines),
        advice="See the time by line, and look for work that need not be done in every step.",
        share=1 - computing,
        location=lines[0].location if lines else None,
    )


def _describe_phases(context: Context) -> str:
    loop = context.loop
    largest = sorted(PHASES, key=loop.share, reverse=True)[:MAX_NAMED]
    parts = [f"{phase} {percent(loop.share(phase))}" for phase in largest if loop.share(phase)]
    return f"The largest phases of each {duration(loop.step_s)} step are: {', '.join(parts)}."


def _largest_lines_outside_model(context: Context) -> list[LineSeconds]:
    """Return the user's lines that take the most time between the model's computations.

    Lines that compute, or wait for the GPU to, are left out: their time is the useful part.
    """
    useful_phases = (*COMPUTE_PHASES, "sync")
    samples = [sample for sample in context.samples if not sample.worker and sample.phase not in useful_phases]
    lines = [line for line in sum_by_line(samples) if line.location]
    return lines[:MAX_NAMED]


def _describe_lines(context: Context, lines: list[LineSeconds]) -> str:
    if not lines:
        return ""
    parts = [f"{line.location} ({percent(context.share(line.seconds))})" for line in lines]
    return f" Outside the model, these lines have the largest shares of the loop: {'; '.join(parts)}."
