"""The user's own CPU work that leaves the GPU idle, between the phases or inside `forward`."""

from __future__ import annotations

import re
from dataclasses import replace

from nbgpudiag import frameworks
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.samples import sum_by_line, total_s
from nbgpudiag.diagnose.thresholds import MANY_CALLS_A_STEP, NOTABLE_LINE_SHARE
from nbgpudiag.record.model import LineSample
from nbgpudiag.record.vocabulary import Activity, package_name

MAX_NOTABLE_LINES = 8  # time that is spread over more lines is a fixed cost of the step, not a few lines to mend

_CPU_ONLY_PACKAGES = ("numpy", "scipy", "sklearn", "pandas", "PIL", "cv2", "matplotlib")
_CPU_ONLY_CALL = re.compile(r"\b(np\.|cv2\.|sleep\()")  # compiled code leaves no frame, so the line's text must tell
_SAVING_OR_LOGGING_CALL = re.compile(r"save_|\.log\w*\(")


def is_framework_or_import(sample: LineSample) -> bool:
    """Return whether a sample's time is a training framework's own work or an import, not the line's."""
    if sample.activity == Activity.IMPORT:
        return True
    return package_name(sample.activity) in frameworks.loop_packages()


def idle_between_phases(context: Context) -> list[LineSample]:
    """Return the user's samples in the `other` phase, scaled to the seconds in which they held the GPU up.

    A line that makes many synchronizing calls is left out, since `sync-stall` reports it.
    """
    samples = context.samples_in("other")
    sampled_s = total_s(samples)
    scale = context.idle_s("other") / sampled_s if sampled_s else 0.0
    many_calls = MANY_CALLS_A_STEP * context.loop.steps
    synchronizing = {call.location for call in context.calls("sync") if call.count >= many_calls}
    own = [sample for sample in samples if _is_users_work(sample) and sample.location not in synchronizing]
    return _scale_seconds(own, scale)


def notable_lines_s(context: Context) -> float:
    """Return the GPU's idle seconds between the phases that fall to a few lines of the user's."""
    lines = sum_by_line(idle_between_phases(context))[:MAX_NOTABLE_LINES]
    return sum(line.seconds for line in lines if context.share(line.seconds) >= NOTABLE_LINE_SHARE)


def idle_in_forward(context: Context) -> list[LineSample]:
    """Return the samples of `forward` that plainly launch no GPU work, scaled to the seconds that they held it up."""
    samples = _cpu_only_in_forward(context)
    if not samples:
        return []
    return _scale_seconds(samples, idle_in_forward_s(context) / total_s(samples))


def idle_in_forward_s(context: Context) -> float:
    """Return the total seconds of `idle_in_forward`."""
    return min(total_s(_cpu_only_in_forward(context)), context.compute_idle_s)


def _is_users_work(sample: LineSample) -> bool:
    """A framework's work is the user's only where the user's line asks it to save or log."""
    if sample.location is None:
        return False
    if is_framework_or_import(sample):
        return _SAVING_OR_LOGGING_CALL.search(sample.location.source) is not None
    return True


def _cpu_only_in_forward(context: Context) -> list[LineSample]:
    if not context.record.on_gpu:
        return []
    return [sample for sample in context.samples_in("forward") if _is_cpu_only(sample)]


def _is_cpu_only(sample: LineSample) -> bool:
    if sample.location is None:
        return False
    if sample.activity == Activity.OWN_WORK:
        return _CPU_ONLY_CALL.search(sample.location.source) is not None
    return package_name(sample.activity) in _CPU_ONLY_PACKAGES


def _scale_seconds(samples: list[LineSample], scale: float) -> list[LineSample]:
    return [replace(sample, seconds=sample.seconds * scale) for sample in samples]
