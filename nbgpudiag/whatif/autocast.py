"""Turning autocast on or off for a whole rerun. Owns what is read and written of `torch.autocast`'s attributes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from nbgpudiag.measure.model import half_precision
from nbgpudiag.runtime.user_code import is_users_module, local_variables, stack
from nbgpudiag.whatif.loader_overrides import Replace

WATCHED_PASSES = 2  # a step may have one for each of two models; they fall within warm-up, so cost no measured time
# Modules whose frames stand between a `with` statement and our `__enter__`.
_PASS_THROUGH = ("nbgpudiag.", "torch.cuda.amp.autocast_mode", "contextlib")


def force_off(replace: Replace) -> None:
    """Disable every autocast region, also those whose objects were made before the cell."""
    enter = torch.autocast.__enter__
    replace(torch.autocast, "__enter__", lambda region: _enter_with(enter, region, {"_enabled": False}))


def force_on(dtype: torch.dtype, replace: Replace, exit_stack: ExitStack) -> None:
    """Run this thread under CUDA autocast until `exit_stack` closes, except for backward passes.

    The user's own `autocast(enabled=use_amp)` around the model call is overridden. A region stays disabled if it
    lies in a module's forward pass or in another region, or if a library disables it: those protect the numerics.
    """
    # The cache of cast weights is emptied only when the outermost region ends, and this one spans many updates.
    exit_stack.enter_context(torch.autocast("cuda", dtype, cache_enabled=False))
    own_depth = _depth()
    enter = torch.autocast.__enter__
    backward = torch.autograd.backward
    numpy = torch.Tensor.numpy

    def enter_region(region: Any) -> Any:
        overrides: dict[str, Any] = {"_cache_enabled": False}
        disables_ours = region.device == "cuda" and not region._enabled and torch.is_autocast_enabled()
        if disables_ours and _depth() == own_depth and _is_users_switch(sys._getframe()):
            overrides.update(_enabled=True, fast_dtype=dtype)
        return _enter_with(enter, region, overrides)

    def backward_in_full_precision(*args: Any, **kwargs: Any) -> None:
        was_enabled = torch.is_autocast_enabled()
        torch.set_autocast_enabled(False)
        try:
            backward(*args, **kwargs)
        finally:
            torch.set_autocast_enabled(was_enabled)

    def numpy_without_bfloat16(tensor: torch.Tensor, **kwargs: Any) -> Any:
        if tensor.dtype == torch.bfloat16:  # NumPy has no such type
            tensor = tensor.float()
        return numpy(tensor, **kwargs)

    replace(torch.autocast, "__enter__", enter_region)
    replace(torch.autograd, "backward", backward_in_full_precision)
    replace(torch.Tensor, "numpy", numpy_without_bfloat16)


def watch_backward(replace: Replace) -> list[bool]:
    """Return a list that tells, for each of the first backward passes, whether it is one of mixed precision.

    That is so if its graph was computed in half precision, and it runs outside autocast itself. A region around
    all of training would keep its casts of the first weights. A pass whose graph does not tell is left out.
    """
    passes: list[bool] = []
    passes_left = WATCHED_PASSES
    backward = torch.autograd.backward

    def watched(tensors: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal passes_left
        if passes_left:
            passes_left -= 1
            is_mixed = _is_mixed_pass(tensors if isinstance(tensors, list | tuple) else [tensors])
            if is_mixed is not None:
                passes.append(is_mixed)
        backward(tensors, *args, **kwargs)

    replace(torch.autograd, "backward", watched)
    return passes


def _is_mixed_pass(losses: Sequence[torch.Tensor]) -> bool | None:
    if torch.is_autocast_enabled():
        return False
    answers = [half_precision.in_graph(loss) for loss in losses]
    if all(answer is None for answer in answers):
        return None
    return any(answers)


def _enter_with(enter: Callable[[Any], Any], region: Any, overrides: dict[str, Any]) -> Any:
    """Enter a region as if it had these attributes, and leave its object as it was."""
    own = {name: getattr(region, name) for name in overrides}
    vars(region).update(overrides)
    try:
        return enter(region)
    finally:
        vars(region).update(own)


def _depth() -> int:
    """Return how many regions are open on this thread. PyTorch has no getter for it."""
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def _is_users_switch(frame: FrameType) -> bool:
    """Whether the region that is being entered from this frame is the user's own, outside any forward pass."""
    callers = [caller for caller in stack(frame) if not _module_of(caller).startswith(_PASS_THROUGH)]
    if not callers or any(_is_forward(caller) for caller in callers):
        return False
    if callers[0].f_code.co_name == "decorate_autocast":  # the region belongs to the function that it decorates
        return is_users_module(getattr(local_variables(callers[0]).get("func"), "__module__", "torch"))
    return is_users_module(_module_of(callers[0]))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_forward(frame: FrameType) -> bool:
    if frame.f_code.co_name not in ("_call_impl", "forward"):
        return False
    return isinstance(local_variables(frame).get("self"), torch.nn.Module)
