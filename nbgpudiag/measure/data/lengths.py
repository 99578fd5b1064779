"""How many batches a sampler gives, found without calling a `__len__` of the user's.

Such a method may shuffle in order to count, and so change the training. Stock samplers' lengths are worked out
here instead, from the lengths that were seen when PyTorch or the user asked for them.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch.utils import data

from nbgpudiag.runtime.passive import attribute, class_attribute, is_a

MAX_SEEN = 256  # far more data sets and samplers than are in use at a time
_CONTAINERS = (list, tuple, range, dict, torch.Tensor)
_NUMBERED = ("WeightedRandomSampler.__len__", "DistributedSampler.__len__")


class Lengths:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[weakref.ref[Any] | None, type, int]] = {}

    def remember(self, sized: object, length: int) -> None:
        """Someone else has measured this data set or sampler."""
        if _is_container(sized):
            return
        reference = None  # tells the object from a later one with the same id
        if type(sized).__weakrefoffset__ and not is_a(sized, torch.Tensor) and not _is_array(sized):
            reference = weakref.ref(sized)
        self._seen.pop(id(sized), None)
        self._seen[id(sized)] = reference, type(sized), length
        if len(self._seen) > MAX_SEEN:
            del self._seen[next(iter(self._seen))]

    def of(self, sized: Any) -> int | None:
        """What `len(sized)` would return, or None if only the user's code could tell."""
        if _is_container(sized):
            return len(sized)
        length = self._of_stock(sized)
        if length is None and id(sized) in self._seen:
            reference, kind, seen = self._seen[id(sized)]
            if kind is type(sized) and (reference is None or reference() is sized):
                return seen
        return length

    def _of_stock(self, sized: Any) -> int | None:
        method = class_attribute(type(sized), "__len__")
        if not str(attribute(method, "__module__")).startswith(("torch.utils.data.", "torchdata.")):
            return None
        name = attribute(method, "__qualname__")
        if name == "BatchSampler.__len__":
            return self._batches(sized)
        if name == "SequentialSampler.__len__":
            return self.of(attribute(sized, "data_source"))
        if name == "RandomSampler.__len__":
            return _number(sized, "_num_samples") or self.of(attribute(sized, "data_source"))
        if name in ("SubsetRandomSampler.__len__", "Subset.__len__"):
            return self.of(attribute(sized, "indices"))
        if name in _NUMBERED:
            return _number(sized, "num_samples")
        if type(sized) is data.TensorDataset:
            return self.of(sized.tensors[0])
        if type(sized) is data.ConcatDataset:
            return sized.cumulative_sizes[-1]
        return None

    def _batches(self, batch_sampler: object) -> int | None:
        rows = self.of(attribute(batch_sampler, "sampler"))
        batch_size = _number(batch_sampler, "batch_size")
        if rows is None or not batch_size:
            return None
        if attribute(batch_sampler, "drop_last") is True:
            return rows // batch_size
        return math.ceil(rows / batch_size)


def _number(owner: object, name: str) -> int | None:
    value = attribute(owner, name)
    return value if type(value) is int else None


def _is_array(value: object) -> bool:
    return any(base.__module__ == "numpy" and base.__name__ == "ndarray" for base in type(value).__mro__)


def _is_container(value: object) -> bool:
    return type(value) in _CONTAINERS or (type(value).__module__ == "numpy" and _is_array(value))
