"""How the first training steps, which a rerun times, stand to the whole loop with its evaluation and later models."""

from __future__ import annotations

from nbgpudiag.record.model import Record
from nbgpudiag.record.totals import stage_totals

UNLIKE_MODELS = 1.15  # steps of one model that take this many times as long as another's: beyond noise
LEAST_MODEL_STEPS = 12  # to time a model by itself: a few of warm-up, and a window


def evaluation_share(record: Record) -> float:
    """Return evaluation's share of the loop, or 0 if it comes only before or after training, and so is paid once."""
    training_starts = [span.start_s for span in record.spans if span.stage == "training"]
    evaluation_starts = [span.start_s for span in record.spans if span.stage == "evaluation"]
    if not training_starts or not any(training_starts[0] < start < training_starts[-1] for start in evaluation_starts):
        return 0.0
    evaluating_s = stage_totals(record, "evaluation").seconds
    return evaluating_s / (evaluating_s + stage_totals(record, "training").seconds)


def loop_speedup(training_speedup: float, unchanged_share: float) -> float:
    """Amdahl's law."""
    return 1 / (unchanged_share + (1 - unchanged_share) / training_speedup)


def first_model_steps(record: Record) -> int | None:
    """Return the steps of a sweep's first model, if the models differ in speed and it has enough steps to be timed.

    Reruns end there. Otherwise the faster side would be timed on other models than the slower.
    """
    steps_s = [model.step_s for model in record.models if model.step_s]
    if not steps_s or max(steps_s) < UNLIKE_MODELS * min(steps_s):
        return None
    steps = record.models[0].steps
    return steps if steps >= LEAST_MODEL_STEPS else None
