"""The error boundary around our code where the user's code calls it, which also hides it from `torch.compile`.

It uses the private frame-evaluation API of Dynamo, the compiler's front end, without importing Dynamo.
"""

from __future__ import annotations

import signal
import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

import torch

from nbgpudiag.runtime import module_tree, passive
from nbgpudiag.runtime.cost_meter import CostMeter

F = TypeVar("F", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame


def skipped(function: F) -> F:
    """A decorator that keeps Dynamo from compiling `function`. What the function calls is still compiled."""
    if hasattr(_frames, "set_code_exec_strategy"):
        action = _frames._FrameAction
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    else:
        _frames.skip_code(function.__code__)
    return function


def from_signal_handler(error: BaseException) -> bool:
    """Whether a signal handler raised `error`. It is then the user's, even if the signal interrupted our code."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(handler, "func", handler) for handler in handlers]  # a handler may be a partial
    codes = {getattr(function, "__code__", None) for function in functions}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(frame.f_code in codes for frame in frames[1:])  # the first frame is the one that caught it


def guarded(
    function: Callable[..., Any], on_error: Callable[[Exception], None], meter: CostMeter | None = None
) -> Callable[..., Any]:
    """`function`, made safe to call from the user's code: its errors go to `on_error`, and it is never compiled."""
    set_eval_frame = _frames.set_eval_frame

    def call(*args: Any) -> Any:
        compiler = set_eval_frame(None)
        try:
            if meter is None:
                return function(*args)
            began = meter.now()
            result = function(*args)
            meter.add_call(began)
            return result
        except Exception as error:
            if from_signal_handler(error):
                raise
            return on_error(error)
        finally:
            if compiler is not None:
                set_eval_frame(compiler)

    return skipped(call)


def is_tracing() -> bool:
    """Whether this thread is inside the compiler, which runs modules and backward passes of its own on fake tensors."""
    return torch._guards.TracingContext.try_get() is not None


def is_compiled(thing: object) -> bool:
    """Whether this is a compiled function, or a module with a compiled part."""
    if issubclass(type(thing), torch.nn.Module):
        return any(
            type(part).__name__ == "OptimizedModule" or passive.attribute(part, "_compiled_call_impl") is not None
            for part in module_tree.submodules(cast(torch.nn.Module, thing))
        )
    return type(thing) is FunctionType and hasattr(thing, "_torchdynamo_orig_callable")
