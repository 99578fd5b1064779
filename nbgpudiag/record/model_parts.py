"""The modules that the loop calls itself, and its optimizers. What-ifs on the model are offered from these."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelPart:
    """An outermost module with weights: the whole model, or one of several, such as a GAN's generator."""

    name: str  # its class
    parameters: int
    by_forward: bool = False  # the loop calls its `forward` method, and not the module
    convolutions: int = 0  # in two dimensions
    has_volumes: bool = False  # it has weights of five dimensions, as 3D convolutions do
    channels_last: bool = False


@dataclass(frozen=True)
class Optimizer:
    """An optimizer that made a step."""

    name: str  # its class
    fused: bool = False
    cannot_fuse: str | None = None  # why PyTorch has no fused kernel for it, as a sentence
    momentum: bool = True  # it keeps state for each weight, which plain SGD does not
