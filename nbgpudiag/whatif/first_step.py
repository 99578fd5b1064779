"""Reaching a rerun's models and optimizers at their first use, wherever and whenever the cell makes them."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbgpudiag.runtime import module_tree
from nbgpudiag.runtime.guard import skipped
from nbgpudiag.runtime.patches import Patches
from nbgpudiag.sandbox.effects.scope import inside

OnModel = Callable[[torch.nn.Module, bool], None]  # a model, and whether the loop calls its `forward` method


class FirstCalls:
    """Hands each outermost module with weights to the listeners, just before it is first called.

    Its patch is off during a call, and for good after `stop`, so that it is neither timed nor compiled.
    """

    def __init__(self) -> None:
        self._listeners: list[OnModel] = []
        self._seen: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._patches = Patches()
        self._caller = os.getpid(), get_ident()
        self._is_stopped = False

    def listen(self, listener: OnModel) -> None:
        if not self._listeners:
            self._install()
        self._listeners.append(listener)

    def stop(self) -> None:
        self._is_stopped = True
        self._patches.undo()

    def _install(self) -> None:
        original: Any = torch.nn.Module.__call__

        @skipped
        def __call__(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # As `checkpoints.in_backward_pass`, which Dynamo would try to compile if it were called from here.
            is_recomputed = torch._C._current_graph_task_id() != -1
            if is_recomputed or (os.getpid(), get_ident()) != self._caller:
                return original(module, *args, **kwargs)
            self._patches.undo()
            try:
                self._announce(module_tree.find_whole_model(module, sys._getframe(1)), module)
                return original(module, *args, **kwargs)
            finally:
                if not self._is_stopped:
                    self._patches.set(torch.nn.Module, "__call__", __call__)

        self._patches.set(torch.nn.Module, "__call__", __call__)

    def _announce(self, model: torch.nn.Module, called: torch.nn.Module) -> None:
        if model in self._seen or next(module_tree.parameters(model), None) is None:
            return
        self._seen.update(module_tree.submodules(model))
        for listener in self._listeners:
            listener(model, model is not called)


def before_first_update(callback: Callable[[torch.optim.Optimizer], None]) -> Callable[[], None]:
    """Have `callback` called as each of the rerun's optimizers begins its first step. Returns what ends that."""
    seen: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer not in seen and inside():
            seen.add(optimizer)
            callback(optimizer)

    return register_optimizer_step_pre_hook(before_step).remove
