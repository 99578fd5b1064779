"""Autograd's graph turned round: from each node to the nodes that use its result."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from nbgpudiag.measure import autograd_graph
from nbgpudiag.measure.data.batches import without_subclass_code
from nbgpudiag.measure.memory import storages

MAX_NODES = 20_000  # a transformer of a hundred layers has fewer, and visiting them takes some 30 ms


def find_users(outputs: Iterable[torch.Tensor]) -> dict[Any, list[Any]] | None:
    """Return each node that leads to these tensors, with the nodes that use its result. None if there are too many."""
    with without_subclass_code():
        roots = [storages.node_of(output) for output in outputs]
    sources_of = autograd_graph.find_sources(roots, MAX_NODES)
    if len(sources_of) == MAX_NODES:
        return None
    users: dict[Any, list[Any]] = {node: [] for node in sources_of}
    for node, sources in sources_of.items():
        for source in sources:
            users[source].append(node)
    return users
