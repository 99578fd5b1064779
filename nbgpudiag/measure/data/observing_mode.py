"""A torch function mode that passes each operation on unchanged, and tells a subclass of it before and after."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nbgpudiag.runtime import function_modes
from nbgpudiag.runtime.guard import guarded, skipped

# Both are given the calling frame, the function, its args and its kwargs.
Before = Callable[[FrameType, Any, Any, dict[str, Any]], Any]  # returns None if the operation is of no interest
After = Callable[[FrameType, Any, Any, dict[str, Any], Any, Any], None]  # also what `Before` returned, and the result


class ObservingMode(TorchFunctionMode):
    """Calls `before` and `after` around each operation, until it `is_over`. Their errors go to `on_error`."""

    def __init__(self, before: Before, after: After, on_error: Callable[[Exception], None]) -> None:
        super().__init__()
        self.is_over = False  # it may stay on PyTorch's stack of modes for a while after that
        self._before = guarded(before, on_error)
        self._after = guarded(after, on_error)
        self._with_lost_arguments = guarded(function_modes.with_lost_arguments, on_error)

    @skipped
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if type(func) is FunctionType:  # only a function in Python loses arguments
            kwargs = self._with_lost_arguments(sys._getframe(1), func, args, kwargs) or kwargs
        token = None if self.is_over else self._before(sys._getframe(1), func, args, kwargs)
        result = func(*args, **kwargs)
        if token is not None and not self.is_over:
            self._after(sys._getframe(1), func, args, kwargs, token, result)
        return result
