"""Altering a model in a rerun. The cell may make the model itself, so that happens when it is first called."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from nbgpudiag.runtime.module_tree import submodules
from nbgpudiag.whatif.changes.base import Setup


def before_first_call(setup: Setup, visit: Callable[[torch.nn.Module], None]) -> None:
    """Have `visit` called with each outermost module, before that runs for the first time."""
    seen: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
    original: Any = torch.nn.Module._call_impl

    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module not in seen:
            seen.update(submodules(module))
            visit(module)
        return original(module, *args, **kwargs)

    setup.replace(torch.nn.Module, "_call_impl", call)
