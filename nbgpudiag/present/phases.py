"""The phases of a step as a reader sees them: their meanings, their colours and their shares of the time."""

from __future__ import annotations

from dataclasses import dataclass

from nbgpudiag.record.model import PHASES, Record, Stage
from nbgpudiag.record.totals import Totals, main_stage, steady, whole
from nbgpudiag.record.units import duration

MEANINGS = {
    "data": "waiting for a batch",
    "transfer": "copying to the GPU",
    "forward": "model and loss",
    "backward": "gradients",
    "optimizer": "updating weights",
    "sync": "reading results back",
    "other": "the rest of your code",
    "communication": "waiting for other ranks",
}
# Okabe and Ito's colour-blind-safe palette: cool where the model works, warm where it waits.
COLOURS = {
    "data": "#e69f00",
    "transfer": "#cc79a7",
    "forward": "#56b4e9",
    "backward": "#0072b2",
    "optimizer": "#009e73",
    "sync": "#d55e00",
    "other": "#9aa0a6",
    "communication": "#f0e442",
}
VISIBLE_SHARE = 0.005  # a smaller share would be shown as 0 %
MENTIONED_STAGE_SHARE = 0.05  # of the run; every run has some warm-up, and a short one is not worth a sentence

_STAGE_WORDS: dict[Stage, str] = {
    "outside": "outside the loop",
    "warm-up": "warming up",
    "evaluation": "evaluating",
}


@dataclass(frozen=True)
class PhaseShare:
    """One phase's part of a breakdown. `time` is formatted, and is per step if there were steps."""

    phase: str
    share: float
    time: str


@dataclass(frozen=True)
class Breakdown:
    """Where the time goes, by phase."""

    title: str
    parts: list[PhaseShare]
    remainder: str = ""  # a sentence on the cell's time outside the steps that `parts` describe

    @property
    def shares(self) -> dict[str, float]:
        return {part.phase: part.share for part in self.parts}


def build_breakdown(record: Record) -> Breakdown:
    """Break down a step at steady state, or the whole run where there were no steps."""
    totals = steady(record)
    if not totals.steps:
        return Breakdown("Where the time goes", _visible_phases(whole(record)))
    stage = main_stage(record)
    title = "Where a step's time goes"
    if stage == "evaluation":
        title = "Where an evaluation step's time goes"
    return Breakdown(title, _visible_phases(totals), _describe_other_stages(record, stage))


def _visible_phases(totals: Totals) -> list[PhaseShare]:
    steps = totals.steps or 1
    parts = []
    for phase in PHASES:
        share = totals.share(phase)
        if share >= VISIBLE_SHARE:
            time = duration(totals.phases[phase] / steps)
            parts.append(PhaseShare(phase, share, time))
    return parts


def _describe_other_stages(record: Record, shown_stage: Stage) -> str:
    mentions = []
    for stage, words in _STAGE_WORDS.items():
        if stage == shown_stage:
            continue
        seconds = sum(span.seconds for span in record.spans if span.stage == stage)
        if seconds > MENTIONED_STAGE_SHARE * record.wall_s:
            mentions.append(f"{duration(seconds)} {words}")
    if not mentions:
        return ""
    return f"Besides these steps: {', '.join(mentions)}."
