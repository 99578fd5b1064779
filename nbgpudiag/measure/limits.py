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

from nbgpudiag.measure import modules
from nbgpudiag.measure.course import Course
from nbgpudiag.measure.dynamo import shielded, skipped
from nbgpudiag.measure.patches import Patches


class LimitKeeper:
    def __init__(self, course: Course) -> None:
        self._course = course
        self._patches = Patches()
        self._thread: int | None = None
        self._steps = 0

    def install(self, thread: int, has_loader: bool) -> None:
        self._thread = thread
        step_ended = shielded(self._step_ended, lambda _: None)
        if has_loader:
            self._call_before(dataloader._BaseDataLoaderIter, "__next__", step_ended)
        else:
            modules.listen(step_ended, lambda: None)
            modules.gate.open = False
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
            modules.gate.open = True
            return result

        self._patches.set(torch.autograd, "_engine_run_backward", run_backward)

    def _step_ended(self, *_: Any) -> None:
        if get_ident() == self._thread:
            modules.gate.open = False
            self._steps += 1
            self._course.may_halt(self._steps)

    def remove(self) -> None:
        self._thread = None
        self._patches.undo()
        modules.stop_listening()
