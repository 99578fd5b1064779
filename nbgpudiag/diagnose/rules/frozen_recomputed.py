"""`frozen-recomputed`: frozen layers get the same inputs in every epoch, and compute their results again."""

from __future__ import annotations

from nbgpudiag.diagnose import frozen_cache
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.health import is_mostly_computing
from nbgpudiag.record.frozen import FrozenWork
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted, duration, number, percent
from nbgpudiag.record.vocabulary import FindingKind

MIN_SHARE_WHILE_WAITING = 0.2  # beside another cause, only what a person would notice once that is gone


def frozen_recomputed(context: Context) -> Finding | None:
    """Report the frozen work of a loop whose computation is the limit."""
    return _finding(context) if is_mostly_computing(context) else None


def frozen_recomputed_while_waiting(context: Context) -> Finding | None:
    """Report that of any other loop, which the engine lists after whatever the loop waits for."""
    finding = None if is_mostly_computing(context) else _finding(context)
    return finding if finding and (finding.share or 0.0) >= MIN_SHARE_WHILE_WAITING else None


def _finding(context: Context) -> Finding | None:
    record = context.record
    work = record.frozen
    training = context.training
    if work is None or not training.steps or not frozen_cache.inputs_come_again(record, work):
        return None
    frozen_s = frozen_cache.frozen_step_s(record, work)
    share = context.share(frozen_s * training.steps)
    evidence = (
        f"Layers with {number(work.parameters)} frozen weights take {duration(frozen_s)} of each "
        f"{duration(training.step_s)} step. {_repeats(work)}, and nothing random is done to them on the way."
    )
    cache = frozen_cache.cache_size(record, work)
    if cache:
        evidence += f" Their results for a whole epoch take {cache}."
    repeats = "run on the same inputs" if work.training_layers else "compute the same results"
    return Finding(
        FindingKind.FROZEN_RECOMPUTED,
        title=f"Frozen layers {repeats} in every epoch, which takes {percent(share)} of the loop's time",
        evidence=evidence,
        advice=_advice(work, fits=cache is None or cache.place != "nowhere"),
        share=share,
        location=work.location or record.model.called_at,
    )


def _repeats(work: FrozenWork) -> str:
    if work.table_samples:
        return f"Each epoch takes its batches from the same {counted(work.table_samples, 'sample')}"
    return f"Of {counted(work.samples_repeated, 'sample')} that came again, all were unchanged"


def _advice(work: FrozenWork, *, fits: bool) -> str:
    advice = "Compute their results once, keep them, and train the other layers on those."
    if not fits:
        advice = "Compute their results once, and keep them on local disk or in half precision."
    if not work.training_layers:
        return advice
    return (
        f"{advice} That would change your results, because their {' and '.join(work.training_layers)} layers "
        "are in training mode. If you did not mean that, call .eval() on the frozen part after each .train()."
    )
