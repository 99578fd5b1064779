"""Sparse gradients for large embedding tables, so that only the rows in use are updated."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbgpudiag.diagnose import table_updates
from nbgpudiag.diagnose.context import Context
from nbgpudiag.measure.gradients.tables import dense_weight
from nbgpudiag.record.model import DenseEmbeddings, Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.runtime.module_tree import submodules
from nbgpudiag.sandbox.effects.scope import inside
from nbgpudiag.whatif.changes.base import Button, Changes, OnlyOn, Setup
from nbgpudiag.whatif.editing.call_site import CallSite
from nbgpudiag.whatif.source_edit import Code, Snippet, Sources
from nbgpudiag.whatif.sparse_updates import SparseUpdates, without_sparse_gradients
from nbgpudiag.whatif.step_model import StepModel
from nbgpudiag.whatif.table_optimizer import with_second_optimizer

NO_TABLES = (
    "No large embedding table was seen of which a step uses only a few rows. One that is frozen, already sparse, "
    "tied to the output layer or inside compiled code does not count."
)
SECOND_OPTIMIZER = "The tables need an optimizer of their own, and where to step it depends on your loop."
CLIPPING = "Your code clips gradients, and that call has to leave the tables out."
_CLASSES = ("Embedding", "EmbeddingBag")
_CLIPPING = ("clip_grad_norm_", "clip_grad_value_")
# Launching the dozen or so operations that sort and merge one table's rows and update them, on a current server.
SPARSE_LAUNCHING_S = 150e-6
# Python's time was hidden behind the tables' kernels, so it is a round figure. A bare lookup needs this share of that.
LEAST_LAUNCHING_SHARE = 1 / 4


class SparseEmbeddings(OnlyOn):
    key = "sparse_embeddings"
    noun = "sparse embeddings"
    advice_on_error = "It may not take sparse gradients. Leave the tables out of that line, with edit={...}."

    def caution(self, value: bool, record: Record) -> str | None:
        optimizer = record.dense_embeddings and record.dense_embeddings.optimizer
        if not optimizer or optimizer.accepts_sparse:
            return None
        return f"Changes the optimization: plain {optimizer.sparse_counterpart} updates the tables."

    def obstacle(self, value: bool, record: Record, changes: Changes) -> str | None:
        return None if record.dense_embeddings else NO_TABLES

    def offer(self, report: Report) -> Button | None:
        if report.record.dense_embeddings is None:
            return None
        return Button("Sparse embeddings", True, position=76, answers=(FindingKind.DENSE_EMBEDDING,))

    def predict(self, value: bool, step: StepModel, record: Record) -> StepModel | None:
        embeddings = record.dense_embeddings
        if embeddings is None:
            return None
        kernels_s = max(0.0, step.kernels_s - table_updates.wasted_s(Context(record), embeddings))
        launching_s = step.launching_s * (LEAST_LAUNCHING_SHARE if step.best_case and step.on_gpu else 1.0)
        return replace(step, kernels_s=kernels_s, launching_s=launching_s + SPARSE_LAUNCHING_S * len(embeddings.tables))

    def apply(self, value: bool, setup: Setup) -> None:
        def make_sparse(model: torch.nn.Module, _: bool) -> None:
            for table in _tables_in(model, setup.record):
                if dense_weight(table) is not None:
                    table.sparse = True
                    table.weight.grad = None  # a sparse gradient that is added to a dense one becomes dense
                    table.weight.data.mul_(1)  # else each first write to a page of the copy would be timed

        setup.on_first_call(make_sparse)
        updates = SparseUpdates()
        hook = register_optimizer_step_pre_hook(lambda *step: updates(*step) if inside() else None)
        setup.stack.callback(hook.remove)
        for name in _CLIPPING:
            setup.replace(torch.nn.utils, name, without_sparse_gradients(getattr(torch.nn.utils, name)))

    def code(self, value: bool, sources: Sources) -> Code:
        embeddings = sources.record.dense_embeddings
        if embeddings is None:
            return []
        sketch = table_updates.sketch(embeddings.optimizer)
        if sources.calls("|".join(_CLIPPING)):
            return [Snippet(f"{sketch}\n# Clip only the gradients of the other weights.", reason=CLIPPING)]
        if embeddings.optimizer and not embeddings.optimizer.accepts_sparse:
            return [with_second_optimizer(embeddings, sources) or Snippet(sketch, reason=SECOND_OPTIMIZER)]
        return [call.edited({"sparse": "True"}) for call in _constructors(embeddings, sources)] or [Snippet(sketch)]

    def watch(self, value: bool, setup: Setup) -> Callable[[Record], bool]:
        are_sparse: list[bool] = []
        setup.on_first_call(lambda model, _: are_sparse.extend(one.sparse for one in _tables_in(model, setup.record)))
        return lambda record: any(are_sparse) and record.dense_embeddings is None


def _constructors(embeddings: DenseEmbeddings, sources: Sources) -> list[CallSite]:
    calls = [call for line in embeddings.defined_at for call in sources.calls_at(line)]
    return [call for call in calls if sources.imported_name(call) in _CLASSES or _loads_table(call)]


def _loads_table(call: CallSite) -> bool:
    """A library's models have a `from_pretrained` too."""
    return call.document.segment(call.node.func).endswith(tuple(f"{name}.from_pretrained" for name in _CLASSES))


def _tables_in(model: torch.nn.Module, record: Record) -> list[torch.nn.Embedding | torch.nn.EmbeddingBag]:
    """Tables are known by their shape. One that is also used whole gets a dense gradient whatever its setting."""
    shapes = {(table.rows, table.width) for table in record.dense_embeddings.tables} if record.dense_embeddings else ()
    tables = [one for one in submodules(model) if isinstance(one, torch.nn.Embedding | torch.nn.EmbeddingBag)]
    return [table for table in tables if tuple(table.weight.shape) in shapes]
