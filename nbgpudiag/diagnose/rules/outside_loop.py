"""`host-code` outside the loop: the user's lines before the first step or after the last take most of the cell."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.host_work import is_framework_or_import
from nbgpudiag.diagnose.samples import sum_by_line, total_s
from nbgpudiag.record.model import LineSample
from nbgpudiag.record.results import Finding
from nbgpudiag.record.totals import stage_totals
from nbgpudiag.record.units import duration, percent
from nbgpudiag.record.vocabulary import FindingKind, package_name

MIN_SHARE = 0.5  # of the cell's time; from there, these lines cost more than the whole loop
MIN_SECONDS = 1.0  # less is not worth a cell of its own

_PYTORCH_PACKAGES = ("torch", "torchvision")


def outside_loop(context: Context) -> Finding | None:
    """Report long work outside the loop. Imports and PyTorch's start-up do not count, as they are paid only once."""
    record = context.record
    samples = [sample for sample in record.samples if _is_users_work_outside_loop(sample)]
    seconds = min(total_s(samples), stage_totals(record, "outside").seconds)
    if seconds < max(MIN_SECONDS, MIN_SHARE * record.wall_s):
        return None
    share = seconds / record.wall_s
    longest, *_ = sum_by_line(samples)
    return Finding(
        FindingKind.HOST_CODE,
        title=f"Code outside the training loop takes {percent(share)} of the cell's time",
        evidence=f"This line takes {duration(longest.seconds)}.",
        advice="Move it to a cell of its own, so that it runs once, or keep its result on disk.",
        share=share,
        location=longest.location,
    )


def _is_users_work_outside_loop(sample: LineSample) -> bool:
    if sample.stage != "outside" or sample.phase != "other" or sample.location is None:
        return False
    if sample.part:  # it runs inside a framework's `fit()`, and cannot be moved to another cell
        return False
    is_pytorch = package_name(sample.activity) in _PYTORCH_PACKAGES
    return not is_pytorch and not is_framework_or_import(sample)
