"""`slow-transfer`: copying data from the host to the GPU takes the time."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.thresholds import MANY_CALLS_A_STEP
from nbgpudiag.record.model import Call, Location
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted, duration, percent, size
from nbgpudiag.record.vocabulary import FindingKind

# A few copies of less than this in a step cost only what any call does. The step then has too little work, which
# `launch-bound` reports.
MIN_STEP_BYTES = 256 * 2**10
CALL_COST_BYTES = 100_000  # a call costs about as much as copying this much
MOSTLY_PAGEABLE_SHARE = 0.5  # of the bytes; with less, pinning could not speed up most of the copying

_COPY_LESS = "Copy less: keep data that is used again on the GPU, or send it in a smaller type and convert it there."
_PINNING_IS_LOST = (
    "The loader pins its batches, but this tensor is not pinned: copy it before any cast or other operation, "
    "and give a batch class of your own a pin_memory() method."
)


def slow_transfer(context: Context) -> Finding | None:
    """Report the time of the `transfer` phase, with advice for many small copies or for pageable memory."""
    transfer_s = context.judged.phases["transfer"]
    if not context.record.on_gpu or not transfer_s:
        return None
    calls = context.calls("transfer")
    step_calls = context.calls_per_step("transfer")
    step_bytes = sum(call.bytes for call in calls) / max(1, context.judged.steps)
    has_many_calls = step_calls >= MANY_CALLS_A_STEP
    if calls and not has_many_calls and step_bytes < MIN_STEP_BYTES:
        return None

    evidence = f"Copying takes {duration(context.per_step(transfer_s))} a step"
    if step_bytes:
        evidence += f", for {size(step_bytes)} in {counted(round(step_calls), 'call')}"
    advice = _COPY_LESS
    command = None
    if has_many_calls:
        advice = "Join the pieces into one tensor and copy that, and move once whatever does not change."
    elif _is_mostly_pageable(calls):
        evidence += ", from ordinary (pageable) memory, which is slower and makes Python wait"
        loader = context.slowest_loader
        if loader and loader.pin_memory:
            advice = f"{_PINNING_IS_LOST} {_COPY_LESS}"
        else:
            advice = f"Use pinned memory, from which a non-blocking copy runs beside Python. {_COPY_LESS}"
            if loader:
                command = "DataLoader(..., pin_memory=True)"
                if not all(call.non_blocking for call in calls if call.pageable_bytes):
                    command += "\n# It helps copies with non_blocking=True."
    share = context.share(transfer_s)
    return Finding(
        FindingKind.SLOW_TRANSFER,
        title=f"Copying data to the GPU takes {percent(share)} of the loop's time",
        evidence=f"{evidence}.",
        advice=advice,
        share=share,
        location=_costliest_line(calls),
        command=command,
    )


def _is_mostly_pageable(calls: list[Call]) -> bool:
    pageable_bytes = sum(call.pageable_bytes for call in calls)
    all_bytes = sum(call.bytes for call in calls)
    return pageable_bytes > MOSTLY_PAGEABLE_SHARE * all_bytes


def _costliest_line(calls: list[Call]) -> Location | None:
    if not calls:
        return None
    costliest = max(calls, key=lambda call: call.bytes + call.count * CALL_COST_BYTES)
    return costliest.location
