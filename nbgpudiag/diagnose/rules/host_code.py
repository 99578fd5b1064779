"""`host-code`: a few lines of the user's own in the loop work on the CPU while the GPU waits."""

from __future__ import annotations

from nbgpudiag.diagnose import host_work
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.line_advice import advise_on_top_line
from nbgpudiag.diagnose.samples import sum_by_line, total_s
from nbgpudiag.diagnose.thresholds import NOTABLE_LINE_SHARE
from nbgpudiag.diagnose.wording import waits_for
from nbgpudiag.record.model import COMPUTE_PHASES, LineSample, Location
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import duration
from nbgpudiag.record.vocabulary import FindingKind, package_name

MAX_FURTHER_LINES = 2  # named beside the longest, so that the evidence stays one sentence


def host_code(context: Context) -> Finding | None:
    """Report the notable lines between the phases, and the work inside the model that launches nothing."""
    # Lines that read data belong to the findings on loading.
    between = [sample for sample in host_work.idle_between_phases(context) if not sample.loading]
    inside = host_work.idle_in_forward(context)
    samples = between + inside
    lines = [line for line in sum_by_line(samples) if context.share(line.seconds) >= NOTABLE_LINE_SHARE]
    if not lines:
        return None
    # Inside the model, small lines count too: a function in pure Python spreads its time over many.
    notable = {line.location for line in lines}
    minor_s = total_s(sample for sample in inside if sample.location not in notable)

    longest, *others = lines
    line_s = context.per_step(longest.seconds)
    evidence = f"This line takes {duration(line_s)} of each {duration(context.judged.step_s)} step, on average"
    for line in others[:MAX_FURTHER_LINES]:
        evidence += f"; {line.location} takes {duration(context.per_step(line.seconds))}"
    cause = f"{len(lines)} lines of yours" if others else "one line of yours"
    share = context.share(sum(line.seconds for line in lines) + minor_s)
    return Finding(
        FindingKind.HOST_CODE,
        title=waits_for(context, share, cause),
        evidence=f"{evidence}. {_describe_place(samples, longest.location)}",
        advice=advise_on_top_line(samples),
        share=share,
        location=longest.location,
    )


def _describe_place(samples: list[LineSample], line: Location | None) -> str:
    largest = max((sample for sample in samples if sample.location == line), key=lambda sample: sample.seconds)
    if largest.phase not in COMPUTE_PHASES:
        return "That is time on the CPU in which nothing is trained."
    place = "the optimizer's step" if largest.phase == "optimizer" else f"the {largest.phase} pass"
    package = package_name(largest.activity)
    subject = f"The time goes to {package}, which runs" if package and package != "torch" else "It runs"
    return f"{subject} inside {place}, but on the CPU: it gives the GPU nothing to do."
