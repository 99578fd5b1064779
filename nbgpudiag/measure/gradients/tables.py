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

from nbgpudiag.measure import autograd_graph
from nbgpudiag.measure.data import batches
from nbgpudiag.measure.memory import storages
from nbgpudiag.record.embeddings import TableOptimizer
from nbgpudiag.record.model import Location
from nbgpudiag.runtime import module_tree, passive, user_code

MIN_TABLE_ELEMENTS = 100_000  # a smaller table is updated whole in less time than a sparse update takes to start
_LOOKUP_NODES = ("EmbeddingBackward0", "EmbeddingBagBackward0")
_MAKES_A_TABLE = r"\bEmbedding(Bag)?(\.from_pretrained)?\("


class _Origin(NamedTuple):
    """Where a module comes from, as far as the modules above it tell."""

    constructor: CodeType | None = None  # of the nearest one whose class is the user's
    attribute: str = ""  # under which that one holds it, or holds a module above it
    in_library: bool = False  # a library's module stands in between, so no line of the user's makes it

    def of_child(self, module: nn.Module, name: str) -> _Origin:
        """Return the origin of the child `name`, given that this is the origin of `module`."""
        function = passive.class_attribute(type(module), "__init__")
        if type(function) is FunctionType and user_code.is_users_file(function.__code__.co_filename):
            return _Origin(function.__code__, name)
        return self if type(module).__module__.startswith("torch.") else self._replace(in_library=True)


class Table(NamedTuple):
    """What is known of one table. It holds neither the module nor its weights."""

    name: str
    rows: int
    width: int
    gpu: int | None
    origin: _Origin


def find_tables(model: nn.Module) -> Iterator[tuple[int, Table]]:
    """Yield the model's large tables that are trained with dense gradients, each after the id of its weights."""
    seen = set()
    pending = [(model, "", _Origin())]
    while pending:
        module, path, origin = pending.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        weight = dense_weight(module)
        if weight is not None:
            with batches.without_subclass_code():
                rows, width = passive.attribute(weight, "shape")
                gpu = torch.Tensor.get_device(weight) if passive.attribute(weight, "is_cuda") else None
            yield id(weight), Table(path, rows, width, gpu, origin)
        for name, child in (passive.attribute(module, "_modules") or {}).items():
            if child is not None:
                child_path = f"{path}.{name}" if path else name
                pending.append((child, child_path, origin.of_child(module, name)))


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
        is_whole = torch.Tensor.dim(weight) == 2  # FSDP flattens it
        return weight if is_whole and storages.requires_grad(weight) else None


def count_lookups(users: list[Any], table: Table) -> int | None:
    """Count the rows that these nodes look up. None if one of them does anything else with the table, or won't say.

    The rows of a node that `tells_rows_late` are left out.
    """
    lookups = 0
    for node in users:
        kind = type(node).__name__
        if kind not in _LOOKUP_NODES or node._saved_sparse:
            return None
        if tells_rows_late(node):
            continue
        if kind == "EmbeddingBackward0":
            lookups += math.prod(autograd_graph.describe_result(node).shape) // table.width
            continue
        indices = autograd_graph.saved_tensor(node, "indices")
        if indices is None:
            return None
        lookups += math.prod(batches.shape_of(indices) or ())
    return lookups


def tells_rows_late(node: Any) -> bool:
    """Whether this is a lookup whose size shows only in the gradient that reaches it, as in an older PyTorch."""
    return type(node).__name__ == "EmbeddingBackward0" and autograd_graph.describe_result(node) is None


def describe_optimizer(optimizer: Any, weight_id: int) -> TableOptimizer | None:
    """Describe how an optimizer updates the weights with this id. None if it does not."""
    for index, group in enumerate(passive.attributes(optimizer).get("param_groups", ())):
        if weight_id in map(id, group["params"]):
            is_on = {key: _is_nonzero(group.get(key)) for key in ("weight_decay", "momentum", "fused")}
            return TableOptimizer(type(optimizer).__name__, group=index, **is_on)
    return None


def _is_nonzero(setting: object) -> bool:
    """A tensor is not read, since that could wait for the GPU."""
    return bool(setting) if type(setting) in (bool, int, float) else setting is not None


def locate(table: Table, filenames: list[str]) -> Location | None:
    """Find the user's line that makes a table, or the library's model that has it. `filenames` run the loop."""
    origin = table.origin
    if origin.constructor:
        return _locate_in(origin.constructor, origin)
    if origin.in_library:
        return None
    rows = "_?".join(str(table.rows))
    outside_classes = rf"^(?!\s*self\.).*{_MAKES_A_TABLE}"
    patterns = (
        rf"^\s*{re.escape(table.name)}\s*=.*{_MAKES_A_TABLE}",
        rf"{outside_classes}(num_embeddings=)?{rows}\b",
        rf"{outside_classes}(?!\d)",
    )
    return next(filter(None, (user_code.search(pattern, filenames) for pattern in patterns)), None)


def _locate_in(constructor: CodeType, origin: _Origin) -> Location | None:
    filename = constructor.co_filename
    last = max(number or 0 for _, _, number in constructor.co_lines())
    numbers = range(constructor.co_firstlineno, last + 1)  # `co_lines` lacks those of comprehensions
    lines = {number: linecache.getline(filename, number).partition("#")[0] for number in numbers}
    naming = [number for number in lines if re.search(rf"\.{re.escape(origin.attribute)}\b", lines[number])]
    if not naming:
        return None
    making = [number for number in lines if re.search(_MAKES_A_TABLE, lines[number]) and not origin.in_library]
    # A call may stand on a line of its own within the statement, or fill a local variable before it.
    ours = [number for number in making if number in naming or not re.match(r"\s*self\.", lines[number])]
    nearest = min(ours, key=lambda number: abs(number - naming[0]), default=naming[0])
    return user_code.location((filename, nearest))
