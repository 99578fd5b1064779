"""What compiling costs once, and after how many steps it has paid for that."""

from __future__ import annotations

import math
from dataclasses import replace

from nbgpudiag.record.results import Experiment
from nbgpudiag.record.units import counted, duration
from nbgpudiag.whatif.changes.compiled import Compile
from nbgpudiag.whatif.trials import TrialRunner

MOST_ROUNDS = 12  # about as many as fit in a usual time limit; the longer one is for compiling, not for measuring


def has_enough_rounds(blank: Experiment, rounds: int, verdict: str) -> bool:
    """Whether a what-if that compiles should end now, although time is left and its interval could be narrower."""
    return bool(blank.changes.get(Compile.key)) and rounds >= MOST_ROUNDS and verdict != "undecided"


def progress_note(blank: Experiment, round_number: int) -> str:
    """Return what to add to the progress text of a changed rerun, which is silent for as long as it compiles."""
    if not blank.changes.get(Compile.key) or round_number > 1:
        return ""
    return f". Compiling comes first, so this may take up to {duration(blank.seconds)}"


def with_compile_cost(runner: TrialRunner, measured: Experiment, batch: float) -> Experiment:
    """Fill in `compile_s` and `break_even_steps`, if the changes compile. `batch` is the samples in a changed step."""
    if not measured.changes.get(Compile.key) or not measured.before or not measured.after:
        return measured
    # The longest is the one from cold. The baseline's is what the cell takes to reach its first step anyway.
    cold_s = max(lead_s for changes, lead_s in runner.leads if Compile.key in changes)
    compile_s = max(0.0, cold_s - next(lead_s for changes, lead_s in runner.leads if not changes))
    saved_s = batch / measured.before.throughput - batch / measured.after.throughput
    steps = math.ceil(compile_s / saved_s) if measured.verdict == "faster" and saved_s > 0 else None
    note = f"Compiling took {duration(compile_s)}, which is not in this figure"
    note += "." if steps is None else f", and pays after {counted(steps, 'step')}."
    reason = f"{measured.reason or ''} {note}".strip()
    return replace(measured, compile_s=compile_s, break_even_steps=steps, reason=reason)
