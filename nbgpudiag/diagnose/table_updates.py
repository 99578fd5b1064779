"""What updating whole embedding tables costs a step, and the code that updates only the rows in use."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.embeddings import TableOptimizer
from nbgpudiag.record.model import DenseEmbeddings

SPARSE_ROW_COST = 4  # times a row of a dense update, since it is also sorted, gathered and scattered


def gradient_s(context: Context, embeddings: DenseEmbeddings) -> float:
    """Return the tables' part of a step's backward pass. It was timed in the first steps, which may be slower."""
    return min(embeddings.gradient_s, _working_s(context, "backward"))


def update_s(context: Context, embeddings: DenseEmbeddings) -> float:
    """Return their part of a step's optimizer phase, whose time follows the number of weights."""
    if embeddings.optimizer is None:
        return 0.0
    elements = sum(table.elements for table in embeddings.tables)
    return _working_s(context, "optimizer") * elements / embeddings.trained_elements


def wasted_s(context: Context, embeddings: DenseEmbeddings) -> float:
    """Return the seconds of a step that sparse gradients would save."""
    used = sum(table.lookups * table.width for table in embeddings.tables)
    used_share = used / sum(table.elements for table in embeddings.tables)
    return (gradient_s(context, embeddings) + update_s(context, embeddings)) * (1 - SPARSE_ROW_COST * used_share)


def _working_s(context: Context, phase: str) -> float:
    """Return a training step's seconds in a phase, without those in which the GPU waits for launches."""
    training = context.training
    seconds = training.busy[phase] if context.record.on_gpu else training.phases[phase]
    return seconds / max(1, training.steps)


def sketch(optimizer: TableOptimizer | None) -> str:
    """Return the lines that give a table sparse gradients, and an optimizer that can use them."""
    table = "table = nn.Embedding(..., sparse=True)  # or nn.EmbeddingBag"
    if optimizer is None or optimizer.accepts_sparse:
        return table
    return (
        f"{table}\n"
        f"table_optimizer = torch.optim.{optimizer.sparse_counterpart}([table.weight], lr=...)\n"
        f"optimizer = {optimizer.name}([p for p in model.parameters() if p is not table.weight], ...)\n"
        "# In the loop, call zero_grad() and step() on both."
    )
