"""Keeping `--steps`, `--seconds` and Stop working after a probe has failed.

The count is rough, and uses none of the code that may have failed. A step is a fetch from a DataLoader, or in a loop
without one, the first module call after a backward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch

from nbgpudiag.measure.data.loader_internals import BASE_ITERATOR
from nbgpudiag.measure.hooks.install import RUN_BACKWARD
from nbgpudiag.measure.steps import module_call
from nbgpudiag.measure.steps.counter import StepCounter
from nbgpudiag.runtime.guard import guarded, skipped
from nbgpudiag.runtime.patches import Patches


class StopFallback:
    """Minimal probes that do nothing but count steps and check the limits."""

    def __init__(self, counter: StepCounter) -> None:
        self._counter = counter
        self._patches = Patches()
        self._thread: int | None = None
        self._steps = 0

    def install(self, training_thread: int, has_loader: bool) -> None:
        self._thread = training_thread
        step_ended = guarded(self._step_ended, on_error=lambda _: None)
        if has_loader:
            self._call_before_fetch(step_ended)
        else:
            module_call.listen(begin=step_ended, end=lambda: None)
            module_call.gate.open = False
            self._open_gate_after_backward()

    def remove(self) -> None:
        self._thread = None
        self._patches.undo()
        module_call.stop_listening()

    def _call_before_fetch(self, listener: Callable[[], None]) -> None:
        original = BASE_ITERATOR.__next__

        @skipped
        def probe(iterator: Any) -> Any:
            __tracebackhide__ = True
            listener()
            return original(iterator)

        self._patches.set(BASE_ITERATOR, "__next__", probe)

    def _open_gate_after_backward(self) -> None:
        original = getattr(torch.autograd, RUN_BACKWARD)

        @skipped
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            result = original(*args, **kwargs)
            module_call.gate.open = True
            return result

        self._patches.set(torch.autograd, RUN_BACKWARD, run_backward)

    def _step_ended(self, *_: Any) -> None:
        if get_ident() == self._thread:
            module_call.gate.open = False
            self._steps += 1
            self._counter.halt_if_due(uncounted_steps=self._steps)
