"""Whether mixed precision is worth a try, judged by a trace's kernels."""

from __future__ import annotations

from dataclasses import dataclass

from nbgpudiag.record.kernels import Kernels
from nbgpudiag.record.units import percent

# Tensor cores are rated at 2 (against TF32) to 8 times single precision; real layers gain less.
HALF_PRECISION_SPEEDUP = 2.5
# Autocast adds casts and a loss scaler, which use up a smaller saving than this share of a step.
MIN_SAVED_SHARE = 0.10
MIN_BUSY_SHARE = 0.5  # on a GPU that is mostly idle, quicker kernels only add to the idle time


@dataclass(frozen=True)
class PrecisionAdvice:
    """Whether to try mixed precision, and a sentence that says why."""

    worth_a_try: bool
    reason: str


def mixed_precision(kernels: Kernels) -> PrecisionAdvice | None:
    """Return advice on mixed precision, or None if the trace has no kernels to judge by."""
    if not kernels.kernel_s or not kernels.utilization:
        return None
    single_share = kernels.single_s / kernels.kernel_s
    saved_share = single_share * (1 - 1 / HALF_PRECISION_SPEEDUP)
    evidence = f"single-precision matrix products and convolutions take {percent(single_share)} of the kernels' time"

    if kernels.half_s > kernels.single_s:
        return _advise_against("is already in use: most matrix arithmetic is in half precision")
    if kernels.tensor_cores is False:
        return _advise_against("would gain little: this card has no tensor cores")
    if saved_share < MIN_SAVED_SHARE:
        return _advise_against(f"would gain little: {evidence}")
    if kernels.utilization < MIN_BUSY_SHARE:
        busy = percent(kernels.utilization)
        return _advise_against(f"can wait: the GPU is busy only {busy} of the traced time. Fix that first")
    return PrecisionAdvice(
        worth_a_try=True,
        reason=f"Mixed precision is worth a try: {evidence}. Use torch.autocast; it changes the numerics.",
    )


def _advise_against(predicate: str) -> PrecisionAdvice:
    return PrecisionAdvice(worth_a_try=False, reason=f"Mixed precision {predicate}.")
