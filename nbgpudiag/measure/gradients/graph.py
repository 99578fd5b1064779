"""Autograd's graph in reverse: from each node to the nodes that use its result.

It has a walk of its own, since reversing the result of `autograd_graph.find_sources` would slow the training loop more.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from nbgpudiag.measure.data.batches import without_subclass_code
from nbgpudiag.measure.memory import storages

MAX_NODES = 20_000  # a transformer of a hundred layers has fewer, and visiting them takes some 30 ms


def find_users(outputs: Iterable[torch.Tensor]) -> dict[Any, list[Any]] | None:
    """Return each node that leads to these tensors, with the nodes that use its result. None if there are too many."""
    with without_subclass_code():
        roots = [storages.node_of(output) for output in outputs]
    users: dict[Any, list[Any]] = {root: [] for root in roots if root is not None}
    pending = list(users)
    while pending:
        node = pending.pop()
        for source, _ in node.next_functions:
            if source is None:
                continue
            if source not in users:
                users[source] = []
                pending.append(source)
            users[source].append(node)
        if len(users) > MAX_NODES:
            return None
    return users
