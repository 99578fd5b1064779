"""`dense-embedding`: a whole large table is updated for the few rows that a batch uses."""

from __future__ import annotations

from nbgpudiag.diagnose import avoidable, table_updates
from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.embeddings import TableOptimizer
from nbgpudiag.record.model import DenseEmbeddings
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted, duration, number, percent
from nbgpudiag.record.vocabulary import FindingKind

MIN_SHARE = 0.2  # of the loop's time; a smaller gain does not repay what sparse gradients rule out
_CLIPPING = "If you clip gradients, leave the sparse ones out."


def dense_embedding(context: Context) -> Finding | None:
    """Report tables whose dense gradients and updates take much of the loop."""
    embeddings = context.record.dense_embeddings
    if embeddings is None:
        return None
    share = avoidable.gained_share(context, table_updates.wasted_s(context, embeddings))
    if share < MIN_SHARE:
        return None
    subject = "a whole embedding table" if len(embeddings.tables) == 1 else "whole embedding tables"
    return Finding(
        FindingKind.DENSE_EMBEDDING,
        title=f"Updating {subject} for the few rows that a batch uses takes {percent(share)} of the loop's time",
        evidence=_describe(context, embeddings),
        advice=f"{_advise(embeddings.optimizer)} {_CLIPPING}",
        share=share,
        location=next(iter(embeddings.defined_at), context.record.model.called_at),
        command=table_updates.sketch(embeddings.optimizer),
    )


def _describe(context: Context, embeddings: DenseEmbeddings) -> str:
    lookups = sum(table.lookups for table in embeddings.tables)
    rows = sum(table.rows for table in embeddings.tables)
    evidence = (
        f"A step uses at most {number(lookups)} of the {number(rows)} rows of {_name(embeddings)}. Of its "
        f"{duration(context.training.step_s)}, the gradient for all rows takes "
        f"{duration(table_updates.gradient_s(context, embeddings))}"
    )
    if embeddings.optimizer:
        update_s = table_updates.update_s(context, embeddings)
        evidence += f", and {embeddings.optimizer.name}'s update of them {duration(update_s)}"
    return f"{evidence}."


def _name(embeddings: DenseEmbeddings) -> str:
    """Return the tables in words, with the largest one's name if it has one.

    A position in a Sequential is no name that the user knows.
    """
    largest, *others = embeddings.tables
    is_named = largest.name and not largest.name.isdigit()
    if others:
        count = counted(len(embeddings.tables), "table")
        return f"{count}, such as `{largest.name}`" if is_named else count
    return f"`{largest.name}`" if is_named else "the table"


def _advise(optimizer: TableOptimizer | None) -> str:
    if optimizer is None:
        return "Pass `sparse=True` to the embedding. SGD, Adagrad and SparseAdam can then update it; Adam cannot."
    if optimizer.accepts_sparse:
        return f"Pass `sparse=True` to the embedding. {optimizer.name} then reaches the same result in less time."
    if optimizer.sparse_counterpart == "SparseAdam":
        decay = ", and there is no weight decay" if optimizer.weight_decay else ""
        return (
            f"Pass `sparse=True` to the embedding and update it with SparseAdam, and keep {optimizer.name} for the "
            f"other weights. The results will differ: a row then moves only in the steps that use it{decay}."
        )
    settings = {"weight decay": optimizer.weight_decay, "momentum": optimizer.momentum, "`fused`": optimizer.fused}
    in_the_way = " or ".join(name for name, is_on in settings.items() if is_on)
    advice = f"Pass `sparse=True` to the embedding, and update it with its own {optimizer.name}, without {in_the_way}."
    if optimizer.weight_decay or optimizer.momentum:
        advice += " The results will differ: a row then moves only in the steps that use it."
    return advice
