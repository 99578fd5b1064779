"""The conclusions about a run: its findings, and the results of what-if reruns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from nbgpudiag.record.comparison import PastRun, RunChange
from nbgpudiag.record.model import Location, Record
from nbgpudiag.record.speedups import with_interval
from nbgpudiag.record.units import size
from nbgpudiag.record.vocabulary import FindingKind

Verdict = Literal[
    "faster", "slower", "no-difference", "undecided", "fits", "grows-less", "grows", "stopped", "failed", "refused"
]


@dataclass(frozen=True)
class Finding:
    """One cause of lost time, or the verdict that there is none, in plain sentences."""

    id: FindingKind  # a plain string if a later version saved an id that this one does not know
    title: str
    evidence: str
    advice: str
    share: float | None = None  # the part of the time at stake, if that is known
    location: Location | None = None  # the user's line to look at
    command: str | None = None  # code or a shell command that carries out the advice


@dataclass(frozen=True)
class Arm:
    """One side of an experiment, the baseline or the changed cell, at steady state."""

    throughput: float  # samples per second
    phases: dict[str, float] = field(default_factory=dict)  # seconds per sample
    bottleneck: str | None = None  # the first finding's title
    epoch_s: float | None = None


@dataclass(frozen=True)
class Growth:
    """The bytes that a step adds to one memory, in the baseline and with the changes."""

    memory: Literal["GPU", "host"]
    before_bytes: int
    after_bytes: int

    def __str__(self) -> str:
        now = size(self.after_bytes) if self.after_bytes else "flat"
        return f"{self.memory} memory grew {size(self.before_bytes)} a step; now {now}"


@dataclass(frozen=True)
class Edit:
    """Whole lines of the user's source, and the lines to put in their place.

    Both texts have their indentation, and no line break at the end. Code for which no place was found has no
    `location` and an empty `old`.
    """

    location: Location | None  # of the first line of `old`
    old: str
    new: str

    def apply(self, source: str) -> str:
        """Return a cell's or file's text with the edit made. Raises ValueError if it lacks the old lines.

        Where they occur twice, those nearest to `location` are replaced. So make a source's last edit first.
        """
        lines = source.split("\n")
        old = self.old.split("\n")
        starts = [index for index in range(len(lines)) if lines[index : index + len(old)] == old]
        if self.location is None or not starts:
            raise ValueError(f"The source does not have the lines {self.old!r}.")
        expected = self.location.line - 1
        start = min(starts, key=lambda index: abs(index - expected))
        lines[start : start + len(old)] = self.new.split("\n")
        return "\n".join(lines)


@dataclass(frozen=True)
class Experiment:
    """Reruns with `changes`, compared with baseline reruns. `low` and `high` bound the interval of `speedup`."""

    changes: dict[str, Any]
    verdict: Verdict
    speedup: float | None = None
    low: float | None = None
    high: float | None = None
    predicted: float | None = None  # the speedup that was expected beforehand
    reason: str | None = None  # why it failed or was refused, or what to know about the result
    code: str | None = None  # the new lines of all `edits`, as one text
    label: str = ""  # "workers 0 → 6"
    code_at: Location | None = None
    before: Arm | None = None
    after: Arm | None = None
    seconds: float | None = None  # the time that it was allowed
    edits: tuple[Edit, ...] = ()  # that keep the change; those of one cell or file are in the order of their lines
    checked: bool = False  # the edited source was run, and had the change's effect and about its speed
    sketch: str | None = None  # why the code is not checked
    run_again: tuple[str, ...] = ()  # after pasting: the files to import and the earlier cells to run, in order
    peak_bytes: int | None = None  # the most GPU memory that the cell's tensors held with the changes
    room_bytes: int | None = None  # for the verdict `fits`: the most that the rerun was allowed
    predicted_peak_bytes: int | None = None  # for a batch that was found: what smaller ones had predicted
    accumulation: str | None = None  # a sketch that keeps the effective batch, if the new one is smaller
    same_results: bool | None = None  # the first losses agree with the baseline's; None if they cannot be compared
    compile_s: float | None = None  # with `compile`: what the first compile took, which `speedup` leaves out
    break_even_steps: int | None = None  # after which that has paid; None unless it is faster
    growth: Growth | None = None  # for the verdicts `grows-less` and `grows`

    def __repr__(self) -> str:
        text = f"{self.label}: {self.verdict}"
        if self.speedup and self.low and self.high:
            text += f", {with_interval(self.speedup, self.low, self.high)}"
        if self.verdict == "fits":
            text += f", with a peak of {size(self.peak_bytes)}"
        if self.growth:
            text += f", {self.growth}"
        if self.reason:
            text += f". {self.reason}"
        return f"<{text}>"


@dataclass(frozen=True)
class Offer:
    """A what-if button. With a `refusal` it is disabled, and says why."""

    name: str  # "More workers"
    changes: dict[str, Any]
    detail: str = ""  # "0 → 6"
    predicted: float | None = None
    caution: str | None = None  # "Changes the optimization", or the wait before the first step
    refusal: str | None = None
    primary: bool = False  # shown up front; the rest fold under More
    seconds: float | None = None  # the time that it may take


@dataclass(frozen=True)
class Report:
    """All that is shown or saved of a run."""

    record: Record
    findings: tuple[Finding, ...]
    experiments: tuple[Experiment, ...] = ()
    since_last: RunChange | None = None
    history: tuple[PastRun, ...] = ()  # of the cell, oldest first, and this run last
