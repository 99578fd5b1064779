"""Keeping `--steps`, `--seconds` and Stop working after a probe has failed.

The count is rough, and uses none of the code that may have failed. A step is a fetch from a DataLoader, or in a loop
without one, the first module call after a backward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch.utils.data import dataloader

from nbgpudiag.measure.steps import module_call
from nbgpudiag.measure.steps.counter import StepCounter
from nbgpudiag.runtime.guard import guarded, skipped
from nbgpudiag.runtime.patches import Patches


class StopFallback:
    def __init__(self, course: StepCounter) -> None:
        self._course = course
        self._patches = Patches()
        self._thread: int | None = None
        self._steps = 0

    def install(self, thread: int, has_loader: bool) -> None:
        self._thread = thread
        step_ended = guarded(self._step_ended, lambda _: None)
        if has_loader:
            self._call_before(dataloader._BaseDataLoaderIter, "__next__", step_ended)
        else:
            module_call.listen(step_ended, lambda: None)
            module_call.gate.open = False
            self._open_gate_after_backward()

    def _call_before(self, owner: type, name: str, listener: Callable[[], None]) -> None:
        original = getattr(owner, name)

        @skipped
        def probe(*args: Any) -> Any:
            __tracebackhide__ = True
            listener()
            return original(*args)

        self._patches.set(owner, name, probe)

    def _open_gate_after_backward(self) -> None:
        original = vars(torch.autograd)["_engine_run_backward"]

        @skipped
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            result = original(*args, **kwargs)
            module_call.gate.open = True
            return result

        self._patches.set(torch.autograd, "_engine_run_backward", run_backward)

    def _step_ended(self, *_: Any) -> None:
        if get_ident() == self._thread:
            module_call.gate.open = False
            self._steps += 1
            self._course.may_halt(self._steps)

    def remove(self) -> None:
        self._thread = None
        self._patches.undo()
        module_call.stop_listening()
