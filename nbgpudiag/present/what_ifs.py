"""The words for a what-if: what an offer predicts, and what an experiment showed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nbgpudiag.record.model import PHASES
from nbgpudiag.record.results import Arm, Edit, Experiment, Offer
from nbgpudiag.record.units import duration, number, size

MAX_EXPERIMENTS = 10  # the latest are shown; `run.experiments` has them all
NEGLIGIBLE_GAIN = 0.05  # a prediction is too rough to promise less
# A run saved in format 1 may have the verdict `no-difference` for an interval whose ends differ by more than this
# factor. Such an interval does not show that there is no difference, so it is worded as undecided.
WIDE_INTERVAL_RATIO = 2
# The larger a speedup, the wider its interval and the fewer of its decimals mean anything.
TWO_DECIMALS_BELOW = 1.5
ONE_DECIMAL_BELOW = 20
WITH_CODE = ("faster", "fits", "grows-less")  # the verdicts whose code is shown
ACCUMULATION = "Or, to keep your effective batch, accumulate gradients (a sketch, not run):"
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
    """Such as "0 → 6, about 5.2×"."""
    parts = []
    if offer.detail:
        parts.append(offer.detail)
    if offer.predicted is not None:
        parts.append(_describe_prediction(offer.predicted))
    return ", ".join(parts)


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

    decimals = _choose_decimals(experiment.speedup)
    speedup = f"{experiment.speedup:.{decimals}f}×"
    low = experiment.low
    high = experiment.high
    if low is not None and high is not None:
        speedup += f" ({low:.{decimals}f}–{high:.{decimals}f})"
        is_wide = high > WIDE_INTERVAL_RATIO * low
        if verdict == "undecided" or (verdict == "no-difference" and is_wide):
            return f"undecided, {speedup}"
    if verdict == "faster":
        return speedup
    if verdict == "slower":
        return f"slower, {speedup}"
    return f"no measurable difference, {speedup}"


def _choose_decimals(speedup: float) -> int:
    if speedup < TWO_DECIMALS_BELOW:
        return 2
    if speedup < ONE_DECIMAL_BELOW:
        return 1
    return 0


def compare_throughput(experiment: Experiment) -> str:
    """Such as "84 → 437 samples/s, an epoch 10 min → 115 s", or the peak of a change that fits, or the growth."""
    before = experiment.before
    after = experiment.after
    if experiment.growth:
        return str(experiment.growth)
    if experiment.verdict == "fits":
        return f"with a peak of {size(experiment.peak_bytes)}, of the {size(experiment.room_bytes)} that it can have"
    if not before or not after:
        return ""
    text = f"{number(before.throughput)} → {number(after.throughput)} samples/s"
    if after.epoch_s:
        text += f", an epoch {duration(before.epoch_s)} → {duration(after.epoch_s)}"
    if experiment.peak_bytes:
        text += f", peak {size(experiment.peak_bytes)}"
    return text


def compare_phases(experiment: Experiment) -> list[ArmBar]:
    """The bars for before and after; none unless both arms were measured."""
    before = experiment.before
    after = experiment.after
    if not before or not after:
        return []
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
    shares = {phase: arm.phases.get(phase, 0.0) / longest_s for phase in PHASES}
    return ArmBar(name, shares, f"{duration(_sample_s(arm))} a sample")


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
