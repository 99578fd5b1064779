"""PyTorch's optimizers from the inside: whether one can be fused, fusing it, and moving its state."""

from __future__ import annotations

from typing import Any

import torch

from nbgpudiag.record.model_parts import Optimizer
from nbgpudiag.runtime import passive

# The classes that may have a fused kernel, by the module that defines their `step`.
_KERNELS = {
    "torch.optim.adam": "aten::_fused_adam_",
    "torch.optim.adamw": "aten::_fused_adamw_",
    "torch.optim.sgd": "aten::_fused_sgd_",
    "torch.optim.adagrad": "aten::_fused_adagrad_",
}


def describe(optimizer: torch.optim.Optimizer) -> Optimizer:
    """Call it during a step, when the gradients are there. It runs none of the user's code."""
    groups = passive.attribute(optimizer, "param_groups") or []
    with torch._C.DisableTorchFunction():
        cannot_fuse = _why_not_fusable(type(optimizer), groups)
    return Optimizer(
        name=type(optimizer).__name__,
        fused=all(group.get("fused") for group in groups),
        cannot_fuse=cannot_fuse,
        momentum=not passive.is_a(optimizer, torch.optim.SGD) or any(group["momentum"] for group in groups),
    )


def _why_not_fusable(kind: type, groups: list[dict[str, Any]]) -> str | None:
    name = kind.__name__
    kernel = _KERNELS.get(passive.class_attribute(kind, "step").__module__)
    if kernel is None or not all("fused" in group for group in groups):
        return f"PyTorch has no fused kernel for {name}. Its own Adam, AdamW and SGD have one."
    if any(group.get("differentiable") for group in groups):
        return f"{name} cannot be both fused and differentiable."
    weights = [weight for group in groups for weight in group["params"] if weight.requires_grad]
    if not all(weight.is_floating_point() for weight in weights):
        return f"Fused {name} takes no complex weights."
    if any(weight.grad is not None and weight.grad.is_sparse for weight in weights):
        return f"Fused {name} takes no sparse gradients."
    for device in {weight.device.type.upper() for weight in weights}:
        if not torch._C._dispatch_has_kernel_for_dispatch_key(kernel, device):
            return f"This version of PyTorch has no fused {name} for weights on the {device} device."
    return None


def fuse(optimizer: Any) -> None:
    """Make an optimizer what it would be, had it been made with `fused=True`. Its state is kept."""
    for settings in (optimizer.defaults, *optimizer.param_groups):
        settings.update(fused=True, foreach=None)
    if not isinstance(optimizer, torch.optim.Adagrad):
        optimizer._step_supports_amp_scaling = True  # a GradScaler then leaves the unscaling to the kernel
    align_state(optimizer)


def align_state(optimizer: torch.optim.Optimizer) -> None:
    """Give the state the device and layout that it would have, had it been made for the weights as they are now."""
    for group in optimizer.param_groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            for key, value in state.items():
                if not isinstance(value, torch.Tensor):
                    continue
                if key == "step":
                    state[key] = value.to(weight.device, torch.float32) if counts_on_device else value
                elif value.shape != weight.shape or value.is_sparse:
                    state[key] = value.to(weight.device)
                elif (value.device, value.stride()) != (weight.device, weight.stride()):
                    state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
