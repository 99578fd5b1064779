"""The code that gives embedding tables an optimizer of their own, beside one that cannot take sparse gradients."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

import torch

from nbgpudiag.record.model import DenseEmbeddings
from nbgpudiag.runtime import passive
from nbgpudiag.whatif.editing.document import Rewrite
from nbgpudiag.whatif.recompute import accessor
from nbgpudiag.whatif.source_edit import Snippet, Sources

# A hook leaves the loop as it is, with its gradient accumulation and its GradScaler.
_CODE = """\
sparse_tables = [{tables}]
for _table in sparse_tables:
    _table.sparse = True
    _table.zero_grad()
table_optimizer = torch.optim.{kind}([table.weight for table in sparse_tables], lr=1.0)
def update_tables(optimizer, *_):
    table_optimizer.param_groups[0]["lr"] = optimizer.param_groups[{group}]["lr"]
    table_optimizer.step()
    table_optimizer.zero_grad()  # so that {name} passes the tables over
{optimizer}.register_step_pre_hook(update_tables)"""


def with_second_optimizer(embeddings: DenseEmbeddings, sources: Sources) -> Snippet | Rewrite | None:
    """Return lines for the profiled cell. None unless it names one optimizer, and variables hold all the tables."""
    facts = sources.facts
    optimizers = [name for name in facts.optimizers if re.search(rf"\b{name}\b", facts.source)]
    shapes = {(table.rows, table.width) for table in embeddings.tables}
    paths: dict[int, str] = {}
    for name, module in facts.modules.items():
        if re.search(rf"\b{name}\b", facts.source):
            paths = dict(_find_tables(module, name, shapes)) | paths
    if embeddings.optimizer is None or len(optimizers) != 1 or len(paths) != len(embeddings.tables):
        return None
    code = _CODE.format(
        tables=", ".join(paths.values()),
        kind=embeddings.optimizer.sparse_counterpart,
        group=embeddings.optimizer.group,
        name=embeddings.optimizer.name,
        optimizer=optimizers[0],
    )
    return sources.once_defined(optimizers[0], code)


def _find_tables(module: Any, path: str, shapes: Collection[tuple[int, int]]) -> Iterator[tuple[int, str]]:
    """Yield the id of each table with one of these shapes, and its code. It reads only what modules have stored."""
    stored = passive.attributes(module)
    is_table = passive.is_a(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
    if is_table and (stored["num_embeddings"], stored["embedding_dim"]) in shapes:
        yield id(module), path
    for name, child in stored.get("_modules", {}).items():
        if child is not None:
            yield from _find_tables(child, path + accessor(module, name), shapes)
