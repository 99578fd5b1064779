"""Estimating a step's matrix arithmetic and memory traffic from its autograd graph, which runs nothing.

Call it within `batches.without_subclass_code`.
"""

from __future__ import annotations

import math
import re
from functools import lru_cache
from typing import Any, Literal

import torch

from nbgpudiag.measure import autograd_graph
from nbgpudiag.record.graph_work import GraphWork

MAX_NODES = 4000  # those of a 24-layer transformer, which take some tens of milliseconds to visit
MATRIX_PASSES = 3  # the result and the two gradients
# Any other operation reads and writes a tensor in the forward pass, and reads two and writes one in the backward pass.
OTHER_PASSES = 5
CAST_PASSES = 3  # one float32 and one half-precision copy, there and back

Kind = Literal["matrix", "opaque matrix", "custom", "view", "lookup", "float32", "norm", "other"]
# By the start of a node's name, and tried in this order.
_KINDS: dict[Kind, str] = {
    "matrix": r"(Addmm|Mm|Bmm|Baddbmm|Convolution)Backward0$",
    "opaque matrix": r".*(Attention|Rnn|Conv|[mM]mBackward|Mv|Addmv|Linear|Trilinear|Matmul)",
    "custom": r"(?!CopySlices|CopyBackwards)(?!.*Backward\w*\d$)",  # PyTorch's own operations end in a number
    "view": r"(T|View|UnsafeView|Reshape\w*|Permute|Transpose|Expand|Squeeze|Unsqueeze|Alias|AsStrided)Backward",
    "lookup": r"Embedding|Index|Gather|Select|Slice",  # they read only a part of their input
    "float32": r"(Pow|Exp|Log\w*|Softmax|Softplus|Sum|Cumsum|Prod|Rsqrt|Reciprocal|Native(Layer|Group)Norm"
    r"|Linalg\w*|\w*Loss\w*|BinaryCrossEntropy\w*|ToCopy)Backward",  # autocast runs these in float32
    "norm": r".*BatchNorm",  # it follows its input, although its weights stay in float32
}
_NO_SHAPE: tuple[int, ...] = ()


class GraphSurvey:
    """Adds up the graphs of one step's backward passes."""

    def __init__(self) -> None:
        self._nodes_left = MAX_NODES
        self._hides_matrix_work = False
        self._flops = 0
        self._matrix_bytes = 0
        self._halved_bytes = 0
        self._kept_bytes = 0
        self._cast_bytes = 0

    def result(self) -> GraphWork | None:
        """Return the sums. None if there was no graph, or too large a one."""
        if not 0 < self._nodes_left < MAX_NODES:
            return None
        return GraphWork(
            matrix_flops=None if self._hides_matrix_work else self._flops,
            matrix_bytes=None if self._hides_matrix_work else self._matrix_bytes,
            halved_bytes=self._halved_bytes,
            kept_bytes=self._kept_bytes,
            cast_bytes=self._cast_bytes,
        )

    def add(self, roots: list[Any]) -> None:
        """Visit the graph behind these nodes, in the order of the forward pass."""
        inputs_of = autograd_graph.find_sources(roots, self._nodes_left)
        self._nodes_left -= len(inputs_of)
        if not self._nodes_left:
            return
        sizes = {node: _result_bytes(node) for node in inputs_of}
        in_half: set[Any] = set()  # the nodes whose result autocast would make half precision
        operations = [node for node in inputs_of if not autograd_graph.is_weight(node)]
        for node in sorted(operations, key=lambda node: node._sequence_nr()):
            inputs = inputs_of[node]
            kind = _kind_of(type(node).__name__)
            if _would_be_half(kind, [source in in_half for source in inputs]):
                in_half.add(node)
            if kind in ("matrix", "opaque matrix"):
                self._cast_bytes += CAST_PASSES * sum(sizes[source] for source in inputs if source not in in_half)
            if kind == "matrix":
                self._add_matrix_work(node, sizes[node])
            elif kind in ("opaque matrix", "custom"):
                self._hides_matrix_work = True
            elif kind != "view":
                read = [] if kind == "lookup" else [sizes[source] for source in inputs]
                self._add_traffic(OTHER_PASSES * max([sizes[node], *read]), is_halved=node in in_half)

    def _add_traffic(self, moved_bytes: int, is_halved: bool) -> None:
        if is_halved:
            self._halved_bytes += moved_bytes
        else:
            self._kept_bytes += moved_bytes

    def _add_matrix_work(self, node: Any, result_bytes: int) -> None:
        result = _shape_of(autograd_graph.describe_result(node))
        is_convolution = type(node).__name__.startswith("Convolution")
        counts = _convolution(node, result) if is_convolution else _product(node, result)
        if counts is None or not math.prod(result):
            self._hides_matrix_work = True
            return
        multiplications, operand_elements = counts
        self._flops += MATRIX_PASSES * 2 * multiplications
        self._matrix_bytes += MATRIX_PASSES * (result_bytes + operand_elements * result_bytes // math.prod(result))


@lru_cache(maxsize=512)
def _kind_of(node_name: str) -> Kind:
    return next((kind for kind, pattern in _KINDS.items() if re.match(pattern, node_name)), "other")


def _would_be_half(kind: Kind, inputs_are_half: list[bool]) -> bool:
    if kind in ("matrix", "opaque matrix"):
        return True
    if kind == "norm":
        return any(inputs_are_half)
    return kind != "float32" and bool(inputs_are_half) and all(inputs_are_half)


def _product(node: Any, result: tuple[int, ...]) -> tuple[int, int] | None:
    """Return the multiplications and the operands' elements. An operand is saved only if the other needs a gradient."""
    left = _saved_shape(node, "self", "mat1", "batch1")
    right = _saved_shape(node, "mat2", "batch2")
    if not result or not (left or right):
        return None
    inner = left[-1] if left else right[-2]
    *batch, rows, columns = result
    return math.prod(result) * inner, math.prod(batch) * inner * (rows + columns)


def _convolution(node: Any, result: tuple[int, ...]) -> tuple[int, int] | None:
    inputs = _saved_shape(node, "input")
    weight = _saved_shape(node, "weight")
    if not inputs or not weight:
        return None
    positions = math.prod(inputs if node._saved_transposed else result)
    return positions * math.prod(weight[1:]), math.prod(inputs) + math.prod(weight)


def _saved_shape(node: Any, *names: str) -> tuple[int, ...]:
    """The shape of the first tensor that the node shows under one of these names."""
    for name in names:
        stored = autograd_graph.saved_tensor(node, name)
        if stored is not None:
            return tuple(torch.Tensor.size(stored))
    return _NO_SHAPE


def _shape_of(result: Any) -> tuple[int, ...]:
    return _NO_SHAPE if result is None or result.is_nested_tensor else tuple(result.shape)


def _result_bytes(node: Any) -> int:
    result = autograd_graph.describe_result(node)
    return 0 if result is None else math.prod(_shape_of(result)) * result.dtype.itemsize
