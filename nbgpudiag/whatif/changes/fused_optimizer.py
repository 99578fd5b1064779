"""A fused optimizer: one kernel updates all weights, and reads and writes each of them once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from nbgpudiag.record.model import COMPUTE_PHASES, Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.totals import steady
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.runtime import optimizers
from nbgpudiag.whatif.changes.base import Button, Changes, OnlyOn, SearchState, Setup
from nbgpudiag.whatif.first_step import before_first_update
from nbgpudiag.whatif.source_edit import Code, Snippet, Sources
from nbgpudiag.whatif.step_model import StepModel

# The gains of the optimizer's phase, in the worst case and the best.
# Adam's separate kernels pass over 18 tensors of the weights' size, and the fused one over 7. SGD's have 8 against 5.
ADAM_GAINS = (2.0, 3.0)
MOMENTUM_GAINS = (1.2, 1.7)
LAUNCHING_GAINS = (1.4, 2.4)  # Python still gathers the tensors, but no longer works out a step size for each
LEAST_SHARE = 0.05  # of a step, in the optimizer; with less, the gain would be lost in the noise

NO_CALL = "No call in your code was found to make the optimizer. A library may make it."
_ANSWERS = (FindingKind.GPU_BOUND, FindingKind.CPU_BOUND, FindingKind.LAUNCH_BOUND)


class FusedOptimizer(OnlyOn):
    key = "fused_optimizer"
    noun = "fused optimizer"

    def obstacle(self, value: bool, record: Record, changes: Changes) -> str | None:
        seen = record.model.optimizers
        if _fusable(record):
            return None
        if not seen:
            return "No optimizer of torch.optim made a step in this run, so there is none to fuse."
        unfused = [optimizer for optimizer in seen if not optimizer.fused]
        return unfused[0].cannot_fuse if unfused else f"{seen[0].name} is already fused."

    def advice_on(self, error: str) -> str | None:
        if "gradient clipping" in error:
            return "Lightning cannot clip a fused optimizer's gradients in float16. Try bfloat16, or do not clip."
        return None

    def predict(self, value: bool, step: StepModel, record: Record) -> StepModel | None:
        loop = steady(record)
        computing_s = loop.seconds_in(*COMPUTE_PHASES)
        if not _fusable(record) or not computing_s:
            return None
        share = loop.phases["optimizer"] / computing_s
        case = 1 if step.best_case else 0
        kernels_gain = min(
            MOMENTUM_GAINS[case] if optimizer.name == "SGD" else ADAM_GAINS[case]
            for optimizer in record.model.optimizers
        )
        launching_gain = LAUNCHING_GAINS[case]
        if not all(optimizer.momentum for optimizer in record.model.optimizers):
            kernels_gain = 1.0  # plain SGD is one kernel already
            launching_gain = 1.0
        return replace(
            step,
            kernels_s=step.kernels_s * (1 - share + share / kernels_gain),
            launching_s=step.launching_s * (1 - share + share / launching_gain),
        )

    def offer(self, report: Report) -> Button | None:
        if not _may_gain(report.record):
            return None
        return Button("Fused optimizer", True, position=84, answers=_ANSWERS, needs_room=True)

    def candidates(self, search: SearchState) -> list[bool]:
        return [True] if _may_gain(search.record) else []

    def apply(self, value: bool, setup: Setup) -> None:
        def fuse(optimizer: torch.optim.Optimizer) -> None:
            if not optimizers.describe(optimizer).cannot_fuse:
                optimizers.fuse(optimizer)

        setup.stack.callback(before_first_update(fuse))

    def code(self, value: bool, sources: Sources) -> Code:
        names = _fusable(sources.record)
        calls = sources.current_calls("|".join(names)) if names else []
        if not calls:
            return [Snippet(f"torch.optim.{names[0] if names else 'AdamW'}(..., fused=True)", reason=NO_CALL)]
        return [call.edited({"foreach": None, "fused": "True"}) for call in calls]

    def watch(self, value: bool, setup: Setup) -> Callable[[Record], bool]:
        return lambda record: bool(record.model.optimizers) and not _fusable(record)

    def framework_value(self, value: bool, record: Record) -> Any:
        """The name of the optimizer, since a framework's setting names the algorithm too."""
        return next(iter(_fusable(record)), None)


def _fusable(record: Record) -> list[str]:
    """Return the classes of the optimizers that could be fused, and are not."""
    return [one.name for one in record.model.optimizers if not one.fused and not one.cannot_fuse]


def _may_gain(record: Record) -> bool:
    keeps_state = any(optimizer.momentum for optimizer in record.model.optimizers)
    return bool(_fusable(record)) and keeps_state and steady(record).share("optimizer") >= LEAST_SHARE
