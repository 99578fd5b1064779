"""The channels-last layout of images, in which tensor cores convolve without transposing first."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from nbgpudiag.diagnose.thresholds import VOLTA
from nbgpudiag.measure.model.parts import IMAGE_KERNEL_DIMENSIONS
from nbgpudiag.record.model import Record
from nbgpudiag.record.model_parts import ModelPart
from nbgpudiag.record.results import Report
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.runtime import module_tree, optimizers
from nbgpudiag.whatif.changes.base import Button, Changes, OnlyOn, SearchState, Setup
from nbgpudiag.whatif.changes.precision import MixedPrecision, compute_capability
from nbgpudiag.whatif.first_step import before_first_update
from nbgpudiag.whatif.source_edit import Code, Sources
from nbgpudiag.whatif.step_model import StepModel

# PyTorch's tutorial on memory formats reports gains of 8 to 35 % in half precision on tensor cores.
WORST_GAIN = 1.08
BEST_GAIN = 1.35
LEAST_CONVOLUTIONS = 2  # one alone only cuts a transformer's patches
_CONVERSION = "to(memory_format=torch.channels_last)"


class ChannelsLast(OnlyOn):
    key = "channels_last"
    noun = "channels last"

    def obstacle(self, value: bool, record: Record, changes: Changes) -> str | None:
        parts = [part for part in record.model.parts if part.convolutions]
        if not parts:
            return "The model has no 2D convolution, and the layout matters only to those."
        if any(part.has_volumes for part in parts):
            return "The model also has 3D convolutions, which PyTorch cannot convert to this layout."
        if not _unconverted(record):
            return "The model's weights are already channels-last."
        return None

    def advice_on(self, error: str) -> str | None:
        if "view size is not compatible" in error:
            return "`.view()` cannot flatten a channels-last tensor. Write `.reshape()` on that line, and try again."
        return None

    def predict(self, value: bool, step: StepModel, record: Record) -> StepModel | None:
        if not step.autocast or not _suits(record):
            return None  # in single precision and on the CPU it may gain or lose
        return replace(step, kernels_s=step.kernels_s / (BEST_GAIN if step.best_case else WORST_GAIN))

    def offer(self, report: Report) -> Button | None:
        if not report.record.model.autocast or not _suits(report.record):
            return None
        return Button("Channels last", True, position=82, answers=(FindingKind.GPU_BOUND,), needs_room=True)

    def candidates(self, search: SearchState) -> list[bool]:
        is_half = search.best.get(MixedPrecision.key, search.record.model.autocast)
        return [True] if is_half and _suits(search.record) else []

    def apply(self, value: bool, setup: Setup) -> None:
        """Only the weights are converted. A convolution's result has their layout, whatever its input's is."""

        def convert(model: torch.nn.Module, by_forward: bool) -> None:
            if not any(weight.dim() > IMAGE_KERNEL_DIMENSIONS for weight in module_tree.parameters(model)):
                model.to(memory_format=torch.channels_last)

        setup.on_first_call(convert)
        setup.stack.callback(before_first_update(optimizers.align_state))

    def code(self, value: bool, sources: Sources) -> Code:
        return sources.converting(_unconverted(sources.record), _CONVERSION)

    def watch(self, value: bool, setup: Setup) -> Callable[[Record], bool]:
        return lambda record: any(part.channels_last for part in record.model.parts)


def _unconverted(record: Record) -> list[ModelPart]:
    return [part for part in record.model.parts if part.convolutions and not part.channels_last]


def _suits(record: Record) -> bool:
    """Whether a convolutional model that is not converted yet runs on a GPU with tensor cores."""
    parts = _unconverted(record)
    if sum(part.convolutions for part in parts) < LEAST_CONVOLUTIONS or any(part.has_volumes for part in parts):
        return False
    return (compute_capability(record) or 0.0) >= VOLTA
