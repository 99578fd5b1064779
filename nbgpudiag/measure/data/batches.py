"""The tensors, sample count and size of a batch of any structure, found without running the user's code."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Iterator
from typing import Any

import torch

from nbgpudiag.runtime import passive, user_code

# How far to look into nested containers. The limits bound the cost for a batch of many Python objects, and end a
# cycle. In return, tensors that lie beyond them are missed.
MAX_DEPTH = 4
MAX_WIDTH = 64

UNKNOWN_SIZE = -1  # in place of a batch's sample count

# A context manager within which no `__torch_function__` of the user's runs.
without_subclass_code = torch._C.DisableTorchFunction


def leaves(batch: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the values inside nested lists, tuples, dicts and dataclasses. Any other value is its own leaf."""
    parts = None if depth > MAX_DEPTH else _parts(batch)
    if parts is None:
        yield batch
        return
    for part in parts:
        yield from leaves(part, depth + 1)


def tensors(batch: Any) -> Iterator[torch.Tensor]:
    """Yield the leaves that are tensors."""
    for leaf in leaves(batch):
        if passive.is_a(leaf, torch.Tensor):
            yield leaf


def first_array(batch: Any) -> tuple[Any, tuple[int, ...] | None]:
    """The first leaf that has one dimension or more, and its shape. Both are None if there is no such leaf."""
    if type(batch) is tuple and batch and type(batch[0]) is torch.Tensor and (shape := shape_of(batch[0])):
        return batch[0], shape  # as for nearly every module's call
    for leaf in leaves(batch):
        if shape := shape_of(leaf):
            return leaf, shape
    return None, None


def sample_count(batch: Any, batch_size: int | None = None) -> int:
    """Count a batch's samples, as the first dimension of its first array. `batch_size` is the loader's, if known.

    Without an array or a `batch_size`, the result is `UNKNOWN_SIZE`.
    """
    _, shape = first_array(batch)
    if shape:
        if batch_size is not None and batch_size in shape[:2] and shape[0] > batch_size:
            return batch_size  # the samples are on the second dimension, as in time-first sequences
        return int(shape[0])
    if not batch_size:
        return UNKNOWN_SIZE
    if passive.is_a(batch, list):
        return min(batch_size, list.__len__(batch))
    return batch_size


def size_bytes(batch: Any) -> int:
    """Add up the sizes of a batch's tensors."""
    total = 0
    with without_subclass_code():
        for tensor in tensors(batch):
            total += torch.Tensor.numel(tensor) * torch.Tensor.element_size(tensor)
    return total


def _parts(batch: Any) -> list[Any] | None:
    """What a container holds, or None for a leaf."""
    kind = type(batch)
    if issubclass(kind, torch.Tensor):
        return None
    if issubclass(kind, (dict, list, tuple)):  # not any mapping: h5py's would read its file
        return passive.items(batch, MAX_WIDTH)
    if UserDict in kind.__mro__:
        return _parts(passive.attribute(batch, "data"))
    field_names = passive.class_attribute(kind, "__dataclass_fields__")
    if field_names:
        return [passive.attribute(batch, name) for name in field_names]
    return None


def shape_of(leaf: Any) -> tuple[int, ...] | None:
    """The shape of a tensor or an array. None for a nested tensor, which has none, and for anything else."""
    kind = type(leaf)
    if kind is torch.Tensor:
        return None if leaf.is_nested else leaf.shape
    if passive.is_a(leaf, torch.Tensor):
        with without_subclass_code():
            is_nested = passive.attribute(leaf, "is_nested")
            return None if is_nested else passive.attribute(leaf, "shape")
    shape = passive.attribute(leaf, "shape")
    is_computed = type(passive.class_attribute(kind, "shape")) is property
    if is_computed and not any(map(user_code.is_users_class, kind.__mro__)):
        shape = getattr(leaf, "shape", None)  # a library's property, such as a data frame's, is safe to call
    return shape if passive.is_a(shape, tuple) else None
