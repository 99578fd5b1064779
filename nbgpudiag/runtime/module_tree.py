"""A module's submodules and parameters, read without calling any method that the user may have overridden."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from nbgpudiag.runtime import user_code
from nbgpudiag.runtime.passive import is_a

# Reads a module's `__dict__` as `passive.attributes` does, in a tenth of the time. Large models have thousands.
_read_dict = vars(torch.nn.Module)["__dict__"].__get__


def submodules(root: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yield `root` and each module below it once, in the order of `root.modules()`."""
    seen = set()
    pending = [root]
    while pending:
        module = pending.pop()
        if module is None or id(module) in seen:
            continue
        seen.add(id(module))
        yield module
        children = _registered(module, "_modules")
        pending.extend(reversed(children))


def parameters(root: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Yield each parameter of `root` and the modules below it once, in the order of `root.parameters()`."""
    seen = set()
    for module in submodules(root):
        for parameter in own_parameters(module):
            if id(parameter) in seen:
                continue
            seen.add(id(parameter))
            yield parameter


def own_parameters(module: torch.nn.Module) -> list[torch.Tensor]:
    """Return the parameters of `module`, without those of the modules below it."""
    return [parameter for parameter in _registered(module, "_parameters") if parameter is not None]


def find_whole_model(module: torch.nn.Module, frame: FrameType) -> Any:
    """If the user calls `model.forward()` directly, the probes see only its layers, and `frame` holds the model."""
    if frame.f_code.co_name == "forward":
        owner = user_code.local_variables(frame).get("self")
        if is_a(owner, torch.nn.Module):
            return owner
    return module


def count_parameters(module: torch.nn.Module) -> int:
    """Count the elements of the parameters, leaving out lazy ones, which have no shape before their first call."""
    return count_elements(parameters(module))


def count_elements(weights: Iterable[torch.Tensor]) -> int:
    """Count as `count_parameters` does."""
    total = 0
    with torch._C.DisableTorchFunction():
        for parameter in weights:
            if type(parameter) is torch.nn.Parameter or not torch.nn.parameter.is_lazy(parameter):
                total += torch.Tensor.numel(parameter)
    return total


def _registered(module: torch.nn.Module, table_name: str) -> list[Any]:
    """The values in one of a module's tables. PyTorch lets an entry be None."""
    table = _read_dict(module).get(table_name) if is_a(module, torch.nn.Module) else None
    if table is None:
        return []
    return list(table.values())
