"""Batches that a loop with no DataLoader takes from tensors by itself, as in `data[order[i : i + size]]`."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from nbgpudiag.measure.data import batches
from nbgpudiag.measure.frozen import weights
from nbgpudiag.runtime import passive


class Table(NamedTuple):
    """A tensor from which batches are taken, as it was at that moment."""

    reference: weakref.ref[torch.Tensor]
    version: int
    samples: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Table:
        return cls(weakref.ref(tensor), weights.version(tensor), _length(tensor))

    def is_same(self, other: Table) -> bool:
        tensor = self.reference()
        return tensor is not None and tensor is other.reference() and self.version == other.version


def selection(name: str, args: tuple[Any, ...], result: object) -> Hashable | None:
    """What tells this choice of rows from others in its step. None unless the operation takes some rows of a tensor."""
    if name == "__getitem__":
        table, index = args
    elif name == "index_select" and len(args) == 3 and type(args[1]) is int and args[1] == 0:
        table, _, index = args
    else:
        return None
    if type(table) is not torch.Tensor or type(result) is not torch.Tensor:
        return None
    if not 0 < _length(result) < _length(table) or result.shape[1:] != table.shape[1:]:
        return None
    if type(index) is torch.Tensor:
        return index.data_ptr()  # two slices of one permutation are two objects
    if type(index) is np.ndarray:
        return index.tobytes()
    if type(index) is slice and type(index.stop) is int:
        return ("up to", index.stop)
    return id(index) if passive.is_a(index, list) else None


def _length(tensor: torch.Tensor) -> int:
    shape = batches.shape_of(tensor)
    return shape[0] if shape else 0
