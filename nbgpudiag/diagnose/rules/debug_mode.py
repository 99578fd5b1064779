"""`debug-mode`: a debugging switch that slows every step was left on."""

from __future__ import annotations

from typing import NamedTuple

from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import duration
from nbgpudiag.record.vocabulary import FindingKind


class _DebugSwitch(NamedTuple):
    effect: str  # completes "It ..."
    advice: str


_SWITCHES = {
    "anomaly detection": _DebugSwitch(
        effect="records a stack trace for every operation and checks every gradient",
        advice="Call torch.autograd.set_detect_anomaly(False), or remove detect_anomaly, once the bug is found.",
    ),
    "CUDA_LAUNCH_BLOCKING": _DebugSwitch(
        effect="makes Python wait for every single GPU operation",
        advice="Remove the variable and restart the kernel: CUDA reads it only at start-up.",
    ),
    "PYTORCH_NO_CUDA_MEMORY_CACHING": _DebugSwitch(
        effect="asks the driver for the memory of every tensor",
        advice="Remove the variable and restart the kernel.",
    ),
    "tracemalloc": _DebugSwitch(
        effect="records every allocation that Python makes",
        advice="Call tracemalloc.stop().",
    ),
}


def debug_mode(context: Context) -> Finding | None:
    """Report the first debugging switch that was on, and name the others."""
    seen = [clue for clue in context.record.clues if clue.kind == "debug" and clue.name in _SWITCHES]
    if not seen:
        return None
    first, *others = seen
    switch = _SWITCHES[first.name]
    evidence = f"While the loop ran, {first.name} was on. It {switch.effect}."
    if context.loop.steps:
        evidence += f" A step takes {duration(context.loop.step_s)} with it."
    if others:
        names = ", ".join(other.name for other in others)
        evidence += f" Also on: {names}."
    return Finding(
        FindingKind.DEBUG_MODE,
        title=f"A debugging mode slows every step: {first.name}",
        evidence=evidence,
        advice=switch.advice,
        location=first.location,
    )
