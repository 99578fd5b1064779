"""What our torch function modes share: passing a call on whole, and leaving PyTorch's private stack of modes."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

from nbgpudiag.runtime import user_code

_HANDLER_CODE = torch.overrides.handle_torch_function.__code__  # through it, a function in Python calls a mode
_RENAMED_ARGUMENT = "grad_variables"  # not lost: `autograd.backward` passes it on as `grad_tensors`


def any_is_active() -> bool:
    """Whether this thread has a torch function mode, whose `with` block would pop ours in place of its own."""
    if _get_current_function_mode_stack():
        return True
    # A mode is off the stack during a call that it handles, such as `backward`.
    return any(frame.f_code is _HANDLER_CODE for frame in user_code.stack(sys._getframe()))


def leave_stack(mode: TorchFunctionMode) -> bool:
    """Take a mode off this thread's stack, wherever it lies. Returns False if it is not there."""
    modes = _get_current_function_mode_stack()
    if mode not in modes:
        return False
    for _ in modes:
        _pop_mode()
    for other in modes:
        if other is not mode:
            _push_mode(other)
    return True


def with_lost_arguments(caller: FrameType, func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """`kwargs`, with the arguments that `func` was given and did not hand to a mode. `caller` has called the mode.

    Some of PyTorch's functions forget one. Passed on as it comes, `l1_loss(..., weight=w)` would have no weights.
    """
    first_call = caller.f_back if caller.f_code is _HANDLER_CODE else None
    if first_call is None or first_call.f_code is not getattr(func, "__code__", None):
        return kwargs
    code = first_call.f_code
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    given_by_position = min(len(args), code.co_argcount)
    lost = [name for name in parameters[given_by_position:] if name not in kwargs and name != _RENAMED_ARGUMENT]
    if not lost or torch._C._has_torch_function(args):  # a subclass or another mode loses them without us too
        return kwargs
    given = user_code.local_variables(first_call)
    return kwargs | {name: given[name] for name in lost if name in given}
