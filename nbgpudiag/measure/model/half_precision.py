"""Whether a model already computes in half precision, judged by its weights or by its autograd graph."""

from __future__ import annotations

import torch

from nbgpudiag.measure import autograd_graph
from nbgpudiag.measure.data import batches
from nbgpudiag.runtime import module_tree, passive

MAX_NODES = 500  # of the graph, nearest the loss: several layers of any model, and about a millisecond to visit

_HALF_TYPES = (torch.float16, torch.bfloat16)
# How autograd names the operations that half precision speeds up.
_MATRIX_NODES = ("Addmm", "Mm", "Bmm", "Baddbmm", "Convolution", "CudnnRnn")


def in_autocast() -> bool:
    """Whether CUDA's autocast is on, and not for float32, with which some scripts stand in for no autocast."""
    if not torch.is_autocast_enabled():
        return False
    if hasattr(torch, "get_autocast_dtype"):  # from PyTorch 2.4
        return torch.get_autocast_dtype("cuda") in _HALF_TYPES
    return torch.get_autocast_gpu_dtype() in _HALF_TYPES


def in_weights(module: torch.nn.Module) -> bool:
    """Whether most of the module's weights are of a half-precision type."""
    half = 0
    total = 0
    with batches.without_subclass_code():
        for parameter in module_tree.parameters(module):
            if torch.nn.parameter.is_lazy(parameter):
                continue
            size = torch.Tensor.numel(parameter)
            total += size
            if passive.attribute(parameter, "dtype") in _HALF_TYPES:
                half += size
    return half > total / 2


def in_graph(loss: torch.Tensor) -> bool | None:
    """Whether most of the matrix products and convolutions that led to `loss` gave half-precision results.

    None if the graph shows none of them. A compiled model, for one, is a single node.
    """
    with batches.without_subclass_code():
        root = passive.attribute(loss, "grad_fn")
    nodes = autograd_graph.find_sources([root], MAX_NODES)
    matrix_nodes = [node for node in nodes if type(node).__name__.startswith(_MATRIX_NODES)]
    if not matrix_nodes:
        return None
    half = sum(1 for node in matrix_nodes if _is_half(node, nodes))
    return half > len(matrix_nodes) / 2


def _is_half(node: autograd_graph.Node, sources_of: dict[autograd_graph.Node, list[autograd_graph.Node]]) -> bool:
    """An older PyTorch does not tell a result's type. There, converted weights are the sign of autocast."""
    result = autograd_graph.describe_result(node)
    if result is not None:
        return result.dtype in _HALF_TYPES
    operands = list(sources_of[node])
    for operand in operands:  # it grows meanwhile
        kind = type(operand).__name__
        sources = sources_of.get(operand, [])
        if kind == "TBackward0":  # a linear layer transposes its weights
            operands += sources
        elif kind == "ToCopyBackward0" and any(map(autograd_graph.is_weight, sources)):
            return True
    return False
