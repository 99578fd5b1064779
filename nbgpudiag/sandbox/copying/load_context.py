"""What the functions that rebuild objects know about the load that is under way."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import torch

from nbgpudiag.sandbox.copying.buffers import BufferReader


@dataclass
class LoadContext:
    """One fresh copy, while it is loaded and afterwards."""

    buffers: BufferReader
    shared: list[Any]  # the kernel's own objects, which a rerun inside it uses in place of copies
    redirected: Callable[[Any], Any]  # gives the contained form of a function that writes files
    main: ModuleType = field(default_factory=lambda: ModuleType("__main__"))
    variable: str = ""  # the one that is being loaded
    tensors: list[torch.Tensor] = field(default_factory=list)
    loaders: list[tuple[str, Any]] = field(default_factory=list)  # the DataLoaders, each with its variable
    functions: list[FunctionType] = field(default_factory=list)  # the copies of functions, not those imported
    finalizing: list[Any] = field(default_factory=list)  # objects with a `__del__`
    referents: list[Any] = field(default_factory=list)  # of weak references
    files: list[Any] = field(default_factory=list)
    last_steps: list[Callable[[], object]] = field(default_factory=list)  # need every object to be complete


current: ContextVar[LoadContext] = ContextVar("loading")
