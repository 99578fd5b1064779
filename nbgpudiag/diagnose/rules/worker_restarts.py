"""`worker-restarts`: DataLoader workers are stopped and started again, every epoch or even every step."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.supply import restart_idle_s
from nbgpudiag.diagnose.wording import waits_for
from nbgpudiag.record.model import Loader
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import duration
from nbgpudiag.record.vocabulary import FindingKind

MIN_PASSES = 2  # the first pass has to start the workers
# With fewer batches a pass than this, from a loader that has more, the loop calls `next(iter(loader))` in each step.
MIN_BATCHES_A_PASS = 2


def worker_restarts(context: Context) -> Finding | None:
    """Report the loader whose workers took longest to restart."""
    loader = max(context.record.loaders, key=lambda loader: loader.restart_s, default=None)
    if loader is None or not loader.restart_s or loader.passes < MIN_PASSES:
        return None
    if _restarts_every_step(loader):
        period = "step"
        advice = "Call iter(loader) once, before the loop, and only next() within it."
        command = "batches = iter(loader)  # before the loop"
    elif loader.persistent_workers:  # so each epoch had a new loader
        period = "epoch"
        advice = "Make the DataLoader once, outside the loop: workers persist only as long as their loader does."
        command = "loader = DataLoader(...)  # before the loop"
    else:
        period = "epoch"
        advice = "Keep the workers between epochs"
        advice += "." if loader.objects == 1 else ", and make the DataLoader once, outside the loop."
        command = "DataLoader(..., persistent_workers=True)"
    share = context.share(restart_idle_s(context))
    restarts = loader.passes - 1
    return Finding(
        FindingKind.WORKER_RESTARTS,
        title=waits_for(context, share, f"workers that start again every {period}"),
        evidence=(
            f"The loader's workers were started {loader.passes} times for {loader.batches} batches, "
            f"at {duration(loader.restart_s / restarts)} a time."
        ),
        advice=advice,
        share=share,
        location=loader.used_at,
        command=command,
    )


def _restarts_every_step(loader: Loader) -> bool:
    has_only_one_batch = loader.length == 1
    return loader.batches < MIN_BATCHES_A_PASS * loader.passes and not has_only_one_batch
