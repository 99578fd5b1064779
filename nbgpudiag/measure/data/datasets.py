"""What kind of data set a loader reads, found without running any of the data set's code."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import data

from nbgpudiag import frameworks
from nbgpudiag.record.model import Location
from nbgpudiag.runtime import passive, user_code

_IN_MEMORY_TYPES = (data.TensorDataset, torch.Tensor, list, tuple)


def core_dataset(dataset: Any) -> Any:
    """Unwrap subsets, concatenations and frameworks' stand-ins. A concatenation's first part stands for all."""
    inner = None
    if passive.is_a(dataset, data.Subset):
        inner = passive.attribute(dataset, "dataset")
    elif passive.is_a(dataset, data.ConcatDataset):
        parts = passive.attribute(dataset, "datasets")
        if type(parts) is list:
            inner = parts[0]
    elif view := frameworks.view_loader(dataset):
        inner = view.dataset
    return dataset if inner is None else core_dataset(inner)


def is_iterable(dataset: object) -> bool:
    """Whether this is an iterable-style data set, as opposed to one that is indexed."""
    return data.IterableDataset in type(dataset).__mro__  # `isinstance` could reach a hook of the user's


def is_in_memory(dataset: object) -> bool:
    """Whether this is a plain container or array, which runs none of the user's code for a row."""
    kind = type(dataset)
    return kind in _IN_MEMORY_TYPES or kind.__name__ == "ndarray"


def locate_reader(dataset: object) -> Location | None:
    """Find the first line of the method that reads the data set's rows, or None unless that is the user's code."""
    method_name = "__iter__" if is_iterable(dataset) else "__getitem__"
    method = passive.class_attribute(type(dataset), method_name)
    code = passive.attribute(method, "__code__")
    if code is None or user_code.package_of(code.co_filename) is not None:
        return None
    return user_code.location((code.co_filename, code.co_firstlineno))
