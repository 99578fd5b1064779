"""A module's submodules and parameters, read without calling any method that the user may have overridden."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from nbgpudiag.runtime.passive import attribute


def submodules(root: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """As `root.modules()`."""
    seen = set()
    pending = [root]
    while pending:
        module = pending.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield module
            pending.extend(reversed(_registered(module, "_modules")))


def parameters(root: torch.nn.Module) -> Iterator[torch.Tensor]:
    """As `root.parameters()`."""
    seen = set()
    for module in submodules(root):
        for parameter in _registered(module, "_parameters"):
            if parameter is not None and id(parameter) not in seen:
                seen.add(id(parameter))
                yield parameter


def _registered(module: torch.nn.Module, table_name: str) -> list[Any]:
    table = attribute(module, table_name)
    return [] if table is None else list(table.values())
