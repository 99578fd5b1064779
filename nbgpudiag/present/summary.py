"""The sentences that describe a run as a whole: how it ended, where it ran and what measuring cost."""

from __future__ import annotations

from collections import Counter
from typing import Literal

from nbgpudiag.record.model import Gpu, Record
from nbgpudiag.record.overhead import estimate_delay_s
from nbgpudiag.record.results import Finding, Report
from nbgpudiag.record.units import counted, duration, number
from nbgpudiag.record.vocabulary import FAILURE_KINDS, HEALTHY_KINDS, INCONCLUSIVE_KINDS

_STATUS_OPENINGS = {
    "running": "Running:",
    "finished": "Finished in",
    "stopped": "Stopped after",
    "interrupted": "Interrupted after",
    "failed": "Failed after",
}
SMALLEST_OVERHEAD_PERCENT = 0.1  # the overhead is an estimate, so a smaller figure would be false precision


def is_inconclusive(finding: Finding) -> bool:
    """Whether the finding says only that there is nothing to judge, or nothing yet."""
    return finding.id in INCONCLUSIVE_KINDS


def choose_tone(finding: Finding) -> Literal["healthy", "neutral", "slow"]:
    """The style of a verdict, which sets the colour of the rule beside it."""
    if finding.id in HEALTHY_KINDS:
        return "healthy"
    if is_inconclusive(finding):
        return "neutral"
    return "slow"


def describe_status(record: Record) -> str:
    """Such as "Finished in 20 s, 200 steps"."""
    opening = _STATUS_OPENINGS[record.outcome]
    steps = sum(span.steps for span in record.spans)
    return f"{opening} {duration(record.wall_s)}, {counted(steps, 'step')}"


def describe_early_end(report: Report) -> str | None:
    """What an early end means for the user's model and for this report; None if the run did not end early."""
    record = report.record
    cause = ""
    is_the_verdict = any(finding.id in FAILURE_KINDS for finding in report.findings)
    if record.error and not is_the_verdict:
        cause = record.error.rstrip(".") + ". "
    if record.outcome == "stopped":
        return f"{cause}The weights keep their updates, and later statements did not run."
    if record.outcome == "interrupted":
        return "This report covers the time until the interrupt."
    if record.failure and record.failure.out_of_memory:  # the verdict has the figures of its long message
        cause = f"{record.failure.type}. "
    if record.outcome == "failed":
        return f"{cause}This report covers the time until the error."
    return None


def gpus_in_use(record: Record) -> list[Gpu]:
    """The GPUs that the run used, among those that it could see."""
    return [gpu for gpu in record.cards if gpu.in_use]


def model_is_on_cpu(record: Record) -> bool:
    """Whether the model ran on the CPU, which is assumed where no model was seen."""
    return record.model.device in (None, "cpu")


def describe_idle_gpus(record: Record) -> str | None:
    """A warning if the run uses some of its GPUs and leaves others idle."""
    if record.member:  # a rank leaves the other GPUs to the other ranks
        return None
    used = gpus_in_use(record)
    idle = [str(gpu.index) for gpu in record.cards if not gpu.in_use]
    if not used or not idle:
        return None
    *others, last = idle
    subject = f"GPU {last} sits"
    if others:
        subject = f"GPUs {', '.join(others)} and {last} sit"
    return (
        f"{subject} idle: this run uses {len(used)} of the {len(record.cards)} cards that it can see. "
        "Ask for fewer, or train on all of them with DistributedDataParallel."
    )


def describe_hardware(record: Record) -> str:
    """Such as "2 × Tesla P100, 8 CPU cores"."""
    parts = _name_accelerators(record)
    if record.machine.cores:
        parts.append(counted(record.machine.cores, "CPU core"))
    return ", ".join(parts)


def _name_accelerators(record: Record) -> list[str]:
    if record.cards:
        counts = Counter(gpu.name for gpu in record.cards)
        return [name if count == 1 else f"{count} × {name}" for name, count in counts.items()]
    if model_is_on_cpu(record):
        return ["no usable GPU" if record.machine.no_cuda_reason else "no GPU"]
    return [str(record.model.device)]


def describe_software(record: Record) -> str:
    """Such as "torch 2.3, python 3.11"; empty if no version is known."""
    versions = record.machine.versions
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def describe_overhead(record: Record) -> str | None:
    """What measuring cost, as a sentence; None if that is unknown."""
    delay_s = estimate_delay_s(record)
    if delay_s is None:
        return None
    if delay_s >= record.wall_s:  # some of the cost lies outside the run's own time
        return f"Measuring cost about {duration(delay_s)}."
    percentage = 100 * (delay_s / record.wall_s)
    if percentage < SMALLEST_OVERHEAD_PERCENT:
        return f"Measuring cost under {SMALLEST_OVERHEAD_PERCENT} % of the run."
    return f"Measuring cost about {number(percentage)} % of the run."
