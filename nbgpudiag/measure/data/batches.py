"""Looking into batches of any shape."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Iterator
from typing import Any

import torch

from nbgpudiag.runtime import passive, user_code

MAX_DEPTH, MAX_WIDTH = 4, 64
without_subclass_code = torch._C.DisableTorchFunction  # within it, no `__torch_function__` of the user's runs


def leaves(batch: Any, depth: int = 0) -> Iterator[Any]:
    """What nested lists, tuples, mappings and dataclasses hold."""
    parts = None if depth > MAX_DEPTH else _parts(batch)
    if parts is None:
        yield batch
        return
    for part in parts:
        yield from leaves(part, depth + 1)


def _parts(batch: Any) -> list[Any] | None:
    kind = type(batch)
    if issubclass(kind, torch.Tensor):
        return None
    if issubclass(kind, (dict, list, tuple)):  # not any mapping: h5py's would read its file
        return passive.items(batch, MAX_WIDTH)
    if UserDict in kind.__mro__:
        return _parts(passive.attribute(batch, "data"))
    if fields := passive.class_attribute(kind, "__dataclass_fields__"):
        return [passive.attribute(batch, name) for name in fields]
    return None


def tensors(batch: Any) -> Iterator[torch.Tensor]:
    return (leaf for leaf in leaves(batch) if passive.is_a(leaf, torch.Tensor))


def _shape(leaf: Any) -> tuple[int, ...] | None:
    if type(leaf) is torch.Tensor:
        return None if leaf.is_nested else leaf.shape
    if passive.is_a(leaf, torch.Tensor):
        with without_subclass_code():
            return None if passive.attribute(leaf, "is_nested") else passive.attribute(leaf, "shape")
    shape = passive.attribute(leaf, "shape")
    defined = passive.class_attribute(type(leaf), "shape")
    if type(defined) is property and not any(map(user_code.is_users_class, type(leaf).__mro__)):
        shape = getattr(leaf, "shape", None)  # such as a data frame's
    return shape if passive.is_a(shape, tuple) else None


def sample_count(batch: Any, usual: int | None = None) -> int:
    """The first dimension of the first array, or -1. `usual` wins if it is the second, as in time-first batches."""
    for leaf in leaves(batch):
        if shape := _shape(leaf):
            return usual if usual is not None and usual in shape[:2] and shape[0] > usual else int(shape[0])
    if usual and passive.is_a(batch, list):
        return min(usual, list.__len__(batch))
    return usual or -1


def size_bytes(batch: Any) -> int:
    with without_subclass_code():
        return sum(torch.Tensor.numel(tensor) * torch.Tensor.element_size(tensor) for tensor in tensors(batch))
