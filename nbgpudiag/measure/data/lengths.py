"""How many batches a sampler gives, found without calling a `__len__` of the user's.

Such a method may shuffle in order to count, and so change the training. Stock samplers' lengths are worked out
here instead, from the lengths that were seen when PyTorch or the user asked for them.
"""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch.utils import data

from nbgpudiag.runtime.passive import attribute, class_attribute, is_a

MAX_SEEN = 256  # far more data sets and samplers than are in use at a time
_CONTAINERS = (list, tuple, range, dict, torch.Tensor)
_STOCK_PACKAGES = ("torch.utils.data.", "torchdata.")


class _SeenLength(NamedTuple):
    """The length of an object, and what tells that object from a later one with the same id."""

    length: int
    kind: type
    reference: weakref.ref[Any] | None

    def belongs_to(self, sized: object) -> bool:
        """Whether this is the length of `sized`. Without a weak reference, the type is the only check."""
        if self.kind is not type(sized):
            return False
        return self.reference is None or self.reference() is sized


class LengthFinder:
    """Finds the lengths of samplers and data sets, from their stored attributes and from calls that others made."""

    def __init__(self) -> None:
        self._seen: dict[int, _SeenLength] = {}  # by the object's id, oldest first

    def remember(self, sized: object, length: int) -> None:
        """Keep the result of someone else's call of `len` on a data set or sampler."""
        if _is_plain_container(sized):
            return
        reference = weakref.ref(sized) if _allows_weak_reference(sized) else None
        self._seen.pop(id(sized), None)  # so that it counts as the newest
        self._seen[id(sized)] = _SeenLength(length, type(sized), reference)
        if len(self._seen) > MAX_SEEN:
            oldest_id = next(iter(self._seen))
            del self._seen[oldest_id]

    def find(self, sized: Any) -> int | None:
        """Return what `len(sized)` would, or None if only the user's code could tell."""
        if _is_plain_container(sized):
            return len(sized)
        length = self._compute_stock_length(sized)
        if length is not None:
            return length
        seen = self._seen.get(id(sized))
        if seen is not None and seen.belongs_to(sized):
            return seen.length
        return None

    def _compute_stock_length(self, sized: Any) -> int | None:
        """Do what the object's `__len__` would, if that method is one of PyTorch's own."""
        method = class_attribute(type(sized), "__len__")
        module_name = str(attribute(method, "__module__"))
        if not module_name.startswith(_STOCK_PACKAGES):
            return None
        match attribute(method, "__qualname__"):
            case "BatchSampler.__len__":
                return self._count_batches(sized)
            case "SequentialSampler.__len__":
                return self.find(attribute(sized, "data_source"))
            case "RandomSampler.__len__":
                return _int_attribute(sized, "_num_samples") or self.find(attribute(sized, "data_source"))
            case "SubsetRandomSampler.__len__" | "Subset.__len__":
                return self.find(attribute(sized, "indices"))
            case "WeightedRandomSampler.__len__" | "DistributedSampler.__len__":
                return _int_attribute(sized, "num_samples")
        if type(sized) is data.TensorDataset:
            return self.find(sized.tensors[0])
        if type(sized) is data.ConcatDataset:
            return sized.cumulative_sizes[-1]
        return None

    def _count_batches(self, batch_sampler: object) -> int | None:
        rows = self.find(attribute(batch_sampler, "sampler"))
        batch_size = _int_attribute(batch_sampler, "batch_size")
        if rows is None or not batch_size:
            return None
        if attribute(batch_sampler, "drop_last") is True:
            return rows // batch_size
        return math.ceil(rows / batch_size)


def length_of(sized: Any) -> int | None:
    """Return `len(sized)`, or None if it has none. For reruns only: measuring must not call the user's `__len__`."""
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _int_attribute(owner: object, name: str) -> int | None:
    value = attribute(owner, name)
    return value if type(value) is int else None


def _allows_weak_reference(value: object) -> bool:
    if not type(value).__weakrefoffset__:
        return False
    # `torch.utils.swap_tensors` and `ndarray.resize` refuse an object that has a weak reference.
    return not is_a(value, torch.Tensor) and not _is_array(value)


def _is_array(value: object) -> bool:
    bases = type(value).__mro__
    return any(base.__module__ == "numpy" and base.__name__ == "ndarray" for base in bases)


def _is_plain_container(value: object) -> bool:
    """Whether `len(value)` is sure to run none of the user's code."""
    kind = type(value)
    if kind in _CONTAINERS:
        return True
    return kind.__module__ == "numpy" and _is_array(value)
