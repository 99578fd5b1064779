"""`unused-batch`: the loop draws batches that never reach the model or the loss."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted
from nbgpudiag.record.vocabulary import FindingKind


def unused_batch(context: Context) -> Finding | None:
    """Report the first loader whose batches were seen to go unused."""
    record = context.record
    loader = next((loader for loader in record.loaders if loader.unused), None)
    if loader is None:
        return None
    subject = loader.used_at or "The loop"
    batches = "batches"
    if loader.batch_size:
        batches += f" of {counted(loader.batch_size, 'sample')}"
    return Finding(
        FindingKind.UNUSED_BATCH,
        title="The loop draws batches, but trains on something else",
        evidence=f"{subject} draws {batches}. Over several steps, nothing from them reached the model or the loss.",
        advice=(
            "Pass the loop's own batch to the model and the loss. Check the variable names: "
            "you may be training on the whole data set, or on one old batch, at every step."
        ),
        location=record.model.called_at or loader.used_at,
    )
