"""Reading a tensor's storage and what autograd has saved, with none of the user's code run and nothing computed.

Call these within `batches.without_subclass_code`.
"""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from nbgpudiag.runtime import passive

# Taken from the base class, since a subclass may override them.
_GRAD_FN = passive.class_attribute(torch.Tensor, "grad_fn")
_GRAD = passive.class_attribute(torch.Tensor, "grad")
_REQUIRES_GRAD = passive.class_attribute(torch.Tensor, "requires_grad")
_IS_CUDA = passive.class_attribute(torch.Tensor, "is_cuda")
_PLAIN_DISPATCH = passive.class_attribute(torch.Tensor, "__torch_dispatch__")


class StorageBlock(NamedTuple):
    """The memory of one storage."""

    address: int
    bytes: int


def block_of(tensor: torch.Tensor, gpu: int) -> StorageBlock | None:
    """The memory behind a tensor, or None unless it has some on this GPU."""
    if not _IS_CUDA.__get__(tensor) or torch.Tensor.get_device(tensor) != gpu:
        return None
    if passive.class_attribute(type(tensor), "__torch_dispatch__") is not _PLAIN_DISPATCH:
        return None  # a wrapper or a fake tensor, whose storage has no memory
    try:
        storage = torch.Tensor.untyped_storage(tensor)
        return StorageBlock(storage.data_ptr(), storage.nbytes()) if storage.nbytes() else None
    except RuntimeError:  # a sparse tensor has no single storage
        return None


def node_of(tensor: torch.Tensor) -> Any:
    """The node of autograd's graph that made a tensor, or None."""
    try:
        return _GRAD_FN.__get__(tensor)
    except RuntimeError:  # a view whose base was changed in a way that autograd forbids
        return None


def requires_grad(tensor: torch.Tensor) -> bool:
    return bool(_REQUIRES_GRAD.__get__(tensor))


def gradient_of(leaf: torch.Tensor) -> torch.Tensor | None:
    """The gradient of a leaf tensor. Asking any other tensor would give a warning."""
    gradient: torch.Tensor | None = _GRAD.__get__(leaf)
    return gradient


def saved_by(node: Any) -> list[Any]:
    """What a node has saved, as it is stored. Unpacking it would run hooks, and recompute checkpoints."""
    found = list(passive.attributes(node).values())  # what a custom function has put on its context
    kind: type = type(node)
    for name in _saved_fields(kind):
        with suppress(RuntimeError, AttributeError):  # freed by a backward pass, or hidden by an older PyTorch
            stored = passive.attribute(node, name)
            for saved in stored if type(stored) is tuple else (stored,):
                found += [saved.data, saved.unpack_hook]
    return [value for value in found if value is not None]


@lru_cache(maxsize=256)
def _saved_fields(kind: type) -> tuple[str, ...]:
    return tuple(name for base in kind.__mro__ for name in vars(base) if name.startswith("_raw_saved_"))
