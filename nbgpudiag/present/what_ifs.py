"""The words for a what-if: what an offer predicts, and what an experiment showed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from nbgpudiag.record.comparison import EVALUATION
from nbgpudiag.record.model import PHASES
from nbgpudiag.record.results import Arm, Edit, Experiment, Offer
from nbgpudiag.record.speedups import COMPARED_DIGITS, compare_rates, is_too_wide, with_interval
from nbgpudiag.record.units import duration, number, size

MAX_EXPERIMENTS = 10  # the latest are shown; `run.experiments` has them all
NEGLIGIBLE_GAIN = 0.05  # a prediction is too rough to promise less
# A run saved in format 1 may have the verdict `no-difference` for an interval whose ends differ by more than this
# factor. Such an interval does not show that there is no difference, so it is worded as undecided.
WIDE_INTERVAL_RATIO = 2
RATIO_TOLERANCE = 0.01  # the two speeds are shown only if their ratio is this near to the speed-up
VERDICTS_WITH_CODE = ("faster", "fits", "grows-less")  # only for these is the code to keep shown
ACCUMULATION_HEADING = "Or, to keep your effective batch, accumulate gradients (a sketch, not run):"
MAX_CODE_CHARS = 5000  # about 100 lines; ten experiments with more would not fit in a saved report


class ArmBar(NamedTuple):
    """One of an experiment's two bars: the time per sample by phase, as shares of the slower arm's time."""

    name: str
    shares: dict[str, float]
    time: str


class CodeBlock(NamedTuple):
    """One edit of the code to keep. `code` is None if it is too long to show, as it is never cut."""

    heading: str
    code: str | None


def select_latest(experiments: Sequence[Experiment]) -> tuple[Experiment, ...]:
    """The experiments that a report shows, oldest first."""
    return tuple(experiments[-MAX_EXPERIMENTS:])


def describe_offer(offer: Offer) -> str:
    """Such as "0 → 6, about 5.2×". It is never empty, so that no button is a bare name."""
    parts = []
    if offer.detail:
        parts.append(offer.detail)
    if offer.predicted is not None:
        parts.append(_describe_prediction(offer.predicted))
    return ", ".join(parts) or "gain unknown until measured"


def _describe_prediction(speedup: float) -> str:
    if abs(speedup - 1) <= NEGLIGIBLE_GAIN:
        return "no gain expected"
    return f"about {number(speedup)}×"


def describe_changes(experiment: Experiment) -> str:
    """What was tried, such as "workers 0 → 6"."""
    if experiment.label:
        return experiment.label
    if not experiment.changes:
        return "no change"
    return ", ".join(f"{key}={value}" for key, value in experiment.changes.items())


def describe_outcome(experiment: Experiment) -> str:
    """Such as "5.2× (4.9–5.5)", after the verdict in words unless that is `faster`, and before any warning."""
    speed = _describe_speed(experiment)
    return f"{speed}, with other results" if experiment.same_results is False else speed


def _describe_speed(experiment: Experiment) -> str:
    verdict = experiment.verdict
    if growth := experiment.growth:
        if verdict == "grows":
            return "still grows"
        return "grows less" if growth.after_bytes else "no longer grows"
    if experiment.speedup is None or verdict in ("failed", "refused"):
        return "no measurable difference" if verdict == "no-difference" else verdict

    low = experiment.low
    high = experiment.high
    speedup = with_interval(experiment.speedup, low, high)
    is_wide = low is not None and high is not None and high > WIDE_INTERVAL_RATIO * low
    if verdict == "no-difference":
        return f"undecided, {speedup}" if is_wide else f"no measurable difference, {speedup}"
    return speedup if verdict == "faster" else f"{verdict}, {speedup}"


def compare_throughput(experiment: Experiment) -> str:
    """Such as "84 → 437 samples/s, an epoch 10 min → 115 s", or the peak of a change that fits, or the growth."""
    if experiment.growth:
        return str(experiment.growth)
    if experiment.verdict == "fits":
        return f"with a peak of {size(experiment.peak_bytes)}, of the {size(experiment.room_bytes)} that it can have"
    parts = []
    if arms := _shown_arms(experiment):
        before, after = arms
        parts.append(compare_rates(_loop_throughput(before), _loop_throughput(after)))
        if EVALUATION in after.phases:
            parts.append("counting evaluation")
        if after.epoch_s:
            epochs = [duration(arm.epoch_s, COMPARED_DIGITS) for arm in arms]
            parts.append(f"an epoch {' → '.join(epochs)}")
    if experiment.after and experiment.peak_bytes:
        parts.append(f"peak {size(experiment.peak_bytes)}")
    return ", ".join(parts)


def _shown_arms(experiment: Experiment) -> tuple[Arm, Arm] | None:
    """Both sides, unless their speeds would stand in for a figure that is too noisy, or contradict the figure.

    They can contradict it in a run that an earlier version saved.
    """
    before = experiment.before
    after = experiment.after
    if not before or not after or not experiment.speedup or is_too_wide(experiment.low, experiment.high):
        return None
    ratio = _loop_throughput(after) / _loop_throughput(before)
    return (before, after) if math.isclose(ratio, experiment.speedup, rel_tol=RATIO_TOLERANCE) else None


def _loop_throughput(arm: Arm) -> float:
    """Training samples per second, with the evaluation that the speed-up counts."""
    return 1 / (1 / arm.throughput + arm.phases.get(EVALUATION, 0.0))


def compare_phases(experiment: Experiment) -> list[ArmBar]:
    """The bars for before and after, if their speeds are shown."""
    arms = _shown_arms(experiment)
    if arms is None:
        return []
    before, after = arms
    longest_s = max(_sample_s(before), _sample_s(after))
    if not longest_s:
        return []
    return [
        _arm_bar("before", before, longest_s),
        _arm_bar("after", after, longest_s),
    ]


def _sample_s(arm: Arm) -> float:
    return sum(arm.phases.values())


def _arm_bar(name: str, arm: Arm, longest_s: float) -> ArmBar:
    shares = {phase: arm.phases.get(phase, 0.0) / longest_s for phase in (*PHASES, EVALUATION)}
    return ArmBar(name, shares, f"{duration(_sample_s(arm), COMPARED_DIGITS)} a sample")


def list_code(experiment: Experiment) -> list[CodeBlock]:
    """The code to keep, as one block for each place."""
    edits = experiment.edits
    if not edits and experiment.code:  # saved by an earlier version
        edits = (Edit(experiment.code_at, "", experiment.code),)
    opening = "To keep it" if experiment.checked else "To keep it (a sketch)"
    blocks = []
    for index, edit in enumerate(edits):
        heading = ("And also" if index else opening) + _describe_place(edit)
        if len(edit.new) > MAX_CODE_CHARS:
            blocks.append(CodeBlock(f"{heading}: the code is too long to show, and is in the result's `edits`.", None))
        else:
            blocks.append(CodeBlock(f"{heading}:", edit.new.encode(errors="replace").decode()))
    return blocks


def _describe_place(edit: Edit) -> str:
    if edit.location is None:
        return ""
    if not edit.old:
        return f", at {edit.location}"
    first = edit.location.line
    last = first + edit.old.count("\n")
    lines = f"line {first}" if first == last else f"lines {first}–{last}"
    return f", replace {edit.location.file}, {lines}"


def describe_check(experiment: Experiment) -> str:
    """Whether the code to keep was run, and what to do after pasting it. Empty if there is no code."""
    if not experiment.code and not experiment.edits:
        return ""
    text = "Checked by running the edited source."
    if not experiment.checked:
        text = f"This is a sketch, not checked code. {experiment.sketch or ''}".strip()
    steps = [f"reload {name}" if name.endswith(".py") else f"run {name} again" for name in experiment.run_again]
    if steps:
        text += f" After pasting, {', '.join(steps)}, and then run the profiled cell."
    return text
