"""Reading autograd's graph: its nodes, and the shapes that they know. Nothing is computed, and no hook runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from nbgpudiag.runtime import passive

Node = Any  # a tensor's `grad_fn`, or a node behind it; PyTorch has a class for each operation


def find_sources(roots: Iterable[Node | None], max_nodes: int | None = None) -> dict[Node, list[Node]]:
    """Map these nodes, and each one behind them, to the nodes that made its operation's inputs.

    The nodes nearest the roots come first. A result of `max_nodes` nodes may be only a part of the graph.
    """
    queue = [root for root in roots if root is not None]
    sources_of: dict[Node, list[Node]] = {}
    for node in queue:  # it grows meanwhile
        if node in sources_of:
            continue
        if len(sources_of) == max_nodes:
            break
        sources_of[node] = sources = []
        for source, _ in node.next_functions:
            if source is not None:
                sources.append(source)
        queue += sources
    return sources_of


def is_weight(node: Node) -> bool:
    """Whether this node adds to the gradient of a leaf tensor, which is its `variable`."""
    return type(node).__name__ == "AccumulateGrad"


def describe_result(node: Node) -> Any:
    """Return an object with the `shape`, `dtype` and `is_nested_tensor` of an operation's result, or None.

    A node's input, in the backward pass, is the gradient of that result, and so has the same shape and type.
    """
    gradients = getattr(node, "_input_metadata", None)
    return gradients[0] if gradients else None


def saved_tensor(node: Node, name: str) -> torch.Tensor | None:
    """Return what a node has saved under this name, without unpacking it, which would run hooks.

    None if it has saved no such tensor, under checkpointing, and in an older PyTorch.
    """
    stored = getattr(getattr(node, f"_raw_saved_{name}", None), "data", None)
    return stored if passive.is_a(stored, torch.Tensor) else None
