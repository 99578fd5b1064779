"""Describing an outermost module for the record."""

from __future__ import annotations

import torch

from nbgpudiag.record.model_parts import ModelPart
from nbgpudiag.runtime import module_tree

IMAGE_KERNEL_DIMENSIONS = 4  # outputs, inputs, height and width


def describe(module: torch.nn.Module, parameters: int, by_forward: bool) -> ModelPart:
    """Describe a module without running the user's code. `by_forward`: the loop calls its `forward` directly."""
    with torch._C.DisableTorchFunction():
        weights = [weight for weight in module_tree.parameters(module) if not torch.nn.parameter.is_lazy(weight)]
        kernels = [weight for weight in weights if weight.dim() == IMAGE_KERNEL_DIMENSIONS]
        has_volumes = any(weight.dim() > IMAGE_KERNEL_DIMENSIONS for weight in weights)
        # A 1×1 kernel is contiguous in both layouts, so only the others tell.
        channels_last = any(
            kernel.is_contiguous(memory_format=torch.channels_last) and not kernel.is_contiguous() for kernel in kernels
        )
    return ModelPart(type(module).__name__, parameters, by_forward, len(kernels), has_volumes, channels_last)
