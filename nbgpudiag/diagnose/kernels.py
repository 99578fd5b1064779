"""What a trace adds to the diagnosis, and what it cannot tell."""

from __future__ import annotations

from dataclasses import dataclass

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.rules.loading import waiting_for_data
from nbgpudiag.record.kernels import Kernels
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted, duration, percent
from nbgpudiag.record.vocabulary import FindingKind

# Tensor cores are rated at 2 (against TF32) to 8 times single precision; real layers gain less.
HALF_PRECISION_SPEEDUP = 2.5
# Autocast adds casts and a loss scaler, which eat a smaller gain than this share of a step.
LEAST_GAIN = 0.10
BUSY = 0.5  # on a card that is mostly idle, quicker kernels only add to the idle time
LEAST_STEPS = 3  # the profiler's usual schedule; it has left the warm-up out already
PLAINLY_LOADING = 0.3


@dataclass(frozen=True)
class Precision:
    worth_a_try: bool
    reason: str


def mixed_precision(kernels: Kernels) -> Precision | None:
    """None where the trace has no kernels to judge by."""
    if not (kernels.kernel_s and kernels.utilization):
        return None
    single, half = kernels.single_s / kernels.kernel_s, kernels.half_s / kernels.kernel_s
    share = f"single-precision matrix products and convolutions take {percent(single)} of the kernels' time"
    if half > single:
        return Precision(False, "Mixed precision is already in use: most matrix arithmetic is in half precision.")
    if kernels.tensor_cores is False:
        return Precision(False, "Mixed precision would gain little: this card has no tensor cores.")
    if single * (1 - 1 / HALF_PRECISION_SPEEDUP) < LEAST_GAIN:
        return Precision(False, f"Mixed precision would gain little: {share}.")
    if kernels.utilization < BUSY:
        busy = percent(kernels.utilization)
        return Precision(False, f"Mixed precision can wait: the GPU is busy only {busy} of the time. Fix that first.")
    return Precision(True, f"Mixed precision is worth a try: {share}. Use torch.autocast; it changes the numerics.")


def beyond_trace(case: Context) -> Finding | None:
    """For a loaded trace with steps: the one finding to give if the ordinary rules cannot judge it."""
    record, loop = case.record, case.loop
    if loop.steps < LEAST_STEPS:
        evidence = f"It has {counted(len(record.steps.seconds), 'step')} in {duration(record.wall_s)}."
        return Finding(FindingKind.TOO_SHORT, "The trace is too short to judge", evidence, "Trace five steps or more.")
    if record.gpu_utilization is not None or record.model.device == "cpu":
        return None
    # With no kernels there is only the host's clock. It is right about loading if each step waits for the GPU.
    if all(record.steps.phases.get("sync") or [0]) and loop.share("data") >= PLAINLY_LOADING:
        return waiting_for_data(case)
    return Finding(
        FindingKind.TOO_SHORT,
        "The trace has no GPU kernels, so it cannot show what holds the GPU up",
        "The phases show only where Python spent its time, and the GPU may have been at work meanwhile.",
        "Trace with ProfilerActivity.CUDA. Where that is not allowed, %%gpudiag needs no tracing.",
    )


def unplaced_host_code(case: Context) -> Finding | None:
    """A trace without stacks shows time between the phases, but not whose line it is."""
    if not case.record.from_trace or any(sample.location for sample in case.samples):
        return None
    share = case.share(case.idle_s("other"))
    return Finding(
        FindingKind.HOST_CODE,
        f"{case.waiter} waits {percent(share)} of the time for code between the training steps",
        f"{duration(case.per_step(case.idle_s('other')))} of each step is outside the loader, model and optimizer.",
        "To see the line, trace again with with_stack=True, or run the cell under %%gpudiag.",
        share,
    )
