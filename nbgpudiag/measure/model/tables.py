"""Finding the embedding tables that could have sparse gradients: in the model, in its graph and in the user's code."""

from __future__ import annotations

import linecache
import math
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from nbgpudiag.measure.data import batches
from nbgpudiag.measure.memory import storages
from nbgpudiag.record.embeddings import TableOptimizer
from nbgpudiag.record.model import Location
from nbgpudiag.runtime import module_tree, passive, user_code

MIN_TABLE_ELEMENTS = 100_000  # a smaller table is updated whole in less time than a sparse update takes to start
_LOOKUP_NODES = ("EmbeddingBackward0", "EmbeddingBagBackward0")
_MAKES_A_TABLE = r"\bEmbedding(Bag)?(\.from_pretrained)?\("


class Table(NamedTuple):
    """What is known of one table. It holds neither the module nor its weights."""

    name: str
    rows: int
    width: int
    gpu: int | None
    constructor: CodeType | None  # of the nearest module above it whose class is the user's
    attribute: str  # under which that module holds it, or holds its container


def find_tables(model: nn.Module) -> Iterator[tuple[int, Table]]:
    """Yield the model's large tables that are trained with dense gradients, each after the id of its weights."""
    seen = set()
    pending: list[tuple[nn.Module, str, CodeType | None, str]] = [(model, "", None, "")]
    while pending:
        module, path, constructor, attribute = pending.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        weight = dense_weight(module)
        if weight is not None:
            with batches.without_subclass_code():
                rows, width = passive.attribute(weight, "shape")
                gpu = torch.Tensor.get_device(weight) if passive.attribute(weight, "is_cuda") else None
            yield id(weight), Table(path or type(module).__name__, rows, width, gpu, constructor, attribute)
        own = _users_constructor(module)
        for name, child in (passive.attribute(module, "_modules") or {}).items():
            if child is not None:
                child_path = f"{path}.{name}" if path else name
                pending.append((child, child_path, own or constructor, name if own else attribute))


def dense_weight(module: nn.Module) -> torch.Tensor | None:
    """Return the weights of a large, trained table whose gradient is dense and need not be. None for other modules."""
    if not passive.is_a(module, nn.Embedding | nn.EmbeddingBag):
        return None
    settings = passive.attributes(module)
    if settings.get("sparse") or settings.get("scale_grad_by_freq") or settings.get("mode") == "max":
        return None  # PyTorch has no sparse gradient for the last two
    weight: torch.Tensor | None = settings["_parameters"].get("weight")
    if weight is None or module_tree.count_elements([weight]) < MIN_TABLE_ELEMENTS:
        return None
    with batches.without_subclass_code():
        return weight if storages.requires_grad(weight) else None


def _users_constructor(module: nn.Module) -> CodeType | None:
    function = passive.class_attribute(type(module), "__init__")
    is_users = type(function) is FunctionType and user_code.is_users_file(function.__code__.co_filename)
    return function.__code__ if is_users else None


def count_lookups(users: list[Any], table: Table) -> int | None:
    """Count the rows that these nodes look up. None if one of them does anything else with the table, or won't say."""
    lookups = 0
    for node in users:
        kind = type(node).__name__
        if kind not in _LOOKUP_NODES or node._saved_sparse:
            return None
        if kind == "EmbeddingBackward0":
            lookups += math.prod(node._input_metadata[0].shape) // table.width
            continue
        indices = getattr(node._raw_saved_indices, "data", None)  # unpacking it would run hooks
        if not passive.is_a(indices, torch.Tensor):
            return None
        lookups += math.prod(batches.shape_of(indices) or ())
    return lookups


def describe_optimizer(optimizer: torch.optim.Optimizer, weight_id: int) -> TableOptimizer | None:
    """Describe how an optimizer updates the weights with this id. None if it does not, or only wraps another."""
    for group in passive.attributes(optimizer).get("param_groups", ()):
        if weight_id in map(id, group["params"]):
            is_on = {key: _is_nonzero(group.get(key)) for key in ("weight_decay", "momentum", "fused")}
            return TableOptimizer(type(optimizer).__name__, **is_on)
    return None


def _is_nonzero(setting: object) -> bool:
    """A tensor is not read, since that could wait for the GPU."""
    return bool(setting) if type(setting) in (bool, int, float) else setting is not None


def locate(table: Table) -> Location | None:
    """Find the user's line that makes a table."""
    if table.constructor is None:
        return user_code.search(_MAKES_A_TABLE, [])
    filename = table.constructor.co_filename
    numbers = sorted({number for _, _, number in table.constructor.co_lines() if number})
    if not numbers:
        return None
    # The lines of a comprehension are not among those of the function around it.
    lines = {n: linecache.getline(filename, n).partition("#")[0] for n in range(numbers[0], numbers[-1] + 1)}
    making = [number for number, text in lines.items() if re.search(_MAKES_A_TABLE, text)]
    naming = [number for number, text in lines.items() if re.search(rf"\.{re.escape(table.attribute)}\b", text)]
    if not naming:
        return None
    following = [number for number in making if number >= naming[0]]
    return user_code.location((filename, (following or making[-1:] or naming)[0]))
