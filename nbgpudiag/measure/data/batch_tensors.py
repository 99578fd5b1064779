"""Counting the tensors that a worker would have to send for a batch, whatever objects hold them."""

from __future__ import annotations

import gc
from collections import deque
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType

import torch

from nbgpudiag.runtime import passive

MAX_OBJECTS = 2000  # bounds the search at about a millisecond; tensors beyond it are missed

_SENT_BY_NAME = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)


def count_tensors(batch: object) -> int:
    """Count the distinct tensors that `batch` refers to, as pickling would find them, but running none of its code."""
    count = 0
    seen = {id(batch)}
    unvisited = deque([batch])
    while unvisited:
        value = unvisited.popleft()
        if passive.is_a(value, torch.Tensor):
            count += 1
        elif not passive.is_a(value, _SENT_BY_NAME):
            for member in gc.get_referents(value)[: MAX_OBJECTS - len(seen)]:
                if id(member) not in seen:
                    seen.add(id(member))
                    unvisited.append(member)
    return count
