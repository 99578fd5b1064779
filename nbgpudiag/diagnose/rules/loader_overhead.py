"""`loader-overhead`: a DataLoader puts batches together row by row, from data that is already in memory."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.loading_cause import is_overhead_bound
from nbgpudiag.diagnose.supply import supply, wait_per_step_s
from nbgpudiag.diagnose.wording import waits_for
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted, duration
from nbgpudiag.record.vocabulary import FindingKind


def loader_overhead(context: Context) -> Finding | None:
    """Report a wait for batches that one tensor index would remove."""
    source = supply(context)
    loader = source.loader
    if not source.share or loader is None or not is_overhead_bound(context, source):
        return None
    evidence = f"The data ({loader.dataset}) is already in memory, but each batch is put together row by row"
    if loader.num_workers:
        evidence += f" and sent over from {counted(loader.num_workers, 'worker')}"
    evidence += f": the loop waits {duration(wait_per_step_s(context, source))} a step for it."
    batch_size = loader.batch_size or 1
    return Finding(
        FindingKind.LOADER_OVERHEAD,
        title=waits_for(context, source.share, "batches of data that is already in memory"),
        evidence=evidence,
        advice="Keep the data in tensors, on the GPU if they fit, and take each batch with one index, with no workers.",
        share=source.share,
        location=source.line,
        command=f"for rows in torch.randperm(len(X)).split({batch_size}):\n    x, y = X[rows], Y[rows]",
    )
