"""How long each part of a training framework's loop, such as its logging, holds the loop up."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from nbgpudiag import frameworks
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.samples import scaled, total_s
from nbgpudiag.diagnose.thresholds import NOTABLE_LINE_SHARE
from nbgpudiag.frameworks.framework import Framework
from nbgpudiag.frameworks.parts import STEPS
from nbgpudiag.record.model import COMPUTE_PHASES, FrameworkPart, LineSample, Record


class PartTime(NamedTuple):
    """One part's samples, scaled to the seconds in which the GPU had nothing to do."""

    part: FrameworkPart
    samples: list[LineSample]

    @property
    def seconds(self) -> float:
        return total_s(self.samples)


def framework_of(record: Record) -> Framework | None:
    """Return the framework whose `fit()` took the most time, or else one that the user's own loop calls."""
    seconds: dict[str, float] = defaultdict(float)
    for sample in record.samples:
        if sample.part:
            seconds[sample.part.framework] += sample.seconds
    if seconds:
        return frameworks.named(max(seconds, key=lambda name: seconds[name]))
    activities = {sample.activity for sample in record.samples}
    return next((framework for framework in frameworks.in_use(activities) if framework.fit_frames is None), None)


def is_frameworks_own(sample: LineSample) -> bool:
    """Whether a sample's time is spent inside a framework, so that the user's line is not to blame for it."""
    return sample.part is not None and sample.part.below_line


def notable_parts(context: Context) -> list[PartTime]:
    """Return the parts that hold the loop up, the longest first. The user's own lines in them are left out."""
    by_part: dict[FrameworkPart, list[LineSample]] = defaultdict(list)
    for sample in _idle_samples(context):
        if sample.part and sample.part.below_line and sample.part.kind != STEPS:
            by_part[sample.part].append(sample)
    times = [PartTime(part, samples) for part, samples in by_part.items()]
    notable = [time for time in times if context.share(time.seconds) >= NOTABLE_LINE_SHARE]
    return sorted(notable, key=lambda time: -time.seconds)


def notable_parts_s(context: Context, *phases: str) -> float:
    """Return the GPU's idle seconds in these phases that fall to `notable_parts`."""
    return sum(sample.seconds for time in notable_parts(context) for sample in time.samples if sample.phase in phases)


def _idle_samples(context: Context) -> list[LineSample]:
    samples = [sample for sample in context.samples if not sample.worker]
    computing = [sample for sample in samples if sample.phase in COMPUTE_PHASES]
    waiting = [sample for sample in samples if sample.phase == "sync"]
    between = [sample for sample in samples if sample.phase == "other"]
    hidden_s = total_s(between) - context.judged.phases["other"]
    return [
        *_shrunk_to(computing, context.compute_idle_s),
        *_shrunk_to(waiting, context.idle_s("sync")),
        *_shrunk_to(_without_hidden_waits(between, waiting, hidden_s), context.idle_s("other")),
    ]


def _without_hidden_waits(between: list[LineSample], waiting: list[LineSample], hidden_s: float) -> list[LineSample]:
    """Take `hidden_s` from the parts that were seen to wait for the GPU.

    In a step that is not timed, such a wait looks like work. A progress bar that reads the loss would be blamed for it.
    """
    waited_s = total_s(waiting)
    if hidden_s <= 0 or not waited_s:
        return between
    kept = []
    for part in dict.fromkeys(sample.part for sample in between):
        own = [sample for sample in between if sample.part == part]
        share_of_waits = total_s(sample for sample in waiting if sample.part == part) / waited_s
        kept += _shrunk_to(own, max(0.0, total_s(own) - share_of_waits * hidden_s))
    return kept


def _shrunk_to(samples: list[LineSample], seconds: float) -> list[LineSample]:
    """Shrink the samples to `seconds` in all. They never grow, or one chance sample would stand for a whole phase."""
    sampled_s = total_s(samples)
    if sampled_s <= seconds:
        return samples
    return scaled(samples, seconds / sampled_s)
