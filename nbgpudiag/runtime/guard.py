"""Staying out of `torch.compile`'s way, without importing Dynamo. Owns its private API."""

from __future__ import annotations

import signal
import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

import torch

from nbgpudiag.runtime import module_tree, passive

F = TypeVar("F", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame


def skipped(function: F) -> F:
    """Dynamo leaves this function's own frame alone, and still compiles what it calls."""
    if hasattr(_frames, "set_code_exec_strategy"):
        action = _frames._FrameAction
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    else:
        _frames.skip_code(function.__code__)
    return function


def from_signal_handler(error: BaseException) -> bool:
    """A handler runs wherever the main thread happens to be, our code included, but its error is the user's."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:])


def guarded(function: Callable[..., Any], on_error: Callable[[Exception], None]) -> Callable[..., Any]:
    """Our code, as called from inside the user's: never compiled, and its errors go to `on_error`."""
    set_eval_frame = _frames.set_eval_frame

    def call(*args: Any) -> Any:
        compiler = set_eval_frame(None)
        try:
            return function(*args)
        except Exception as error:
            if from_signal_handler(error):
                raise
            return on_error(error)
        finally:
            if compiler is not None:
                set_eval_frame(compiler)

    return skipped(call)


def is_compiled(thing: object) -> bool:
    """Whether this is a compiled function, or a module with a compiled part."""
    if issubclass(type(thing), torch.nn.Module):
        return any(
            type(part).__name__ == "OptimizedModule" or passive.attribute(part, "_compiled_call_impl") is not None
            for part in module_tree.submodules(cast(torch.nn.Module, thing))
        )
    return type(thing) is FunctionType and hasattr(thing, "_torchdynamo_orig_callable")
