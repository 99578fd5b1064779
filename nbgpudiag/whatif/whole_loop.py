"""How the first training steps, which a rerun times, stand to the whole loop with its evaluation and later models."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from nbgpudiag.record.comparison import EVALUATION
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Arm
from nbgpudiag.record.totals import stage_totals, whole

UNLIKE_MODELS = 1.15  # steps of one model that take this many times as long as another's: beyond noise
LEAST_MODEL_STEPS = 12  # to time a model by itself: a few of warm-up, and a window
# Epochs up to either size are timed whole, since their ends matter. The run must have shown a few of them.
SHORT_EPOCH_S = 0.8  # about one warm-up and one window
SHORT_EPOCH_STEPS = 4  # warm-up would take most of them
LEAST_EPOCHS = 3  # the first is slow and the last may be cut short
SHORT_CYCLE_S = 1.5  # from one evaluation to the next: a rerun of the usual length then meets two


def evaluation_share(record: Record) -> float:
    """Return evaluation's share of the loop, or 0 if it comes only before or after training, and so is paid once."""
    training_starts = [span.start_s for span in record.spans if span.stage == "training"]
    evaluation_starts = [span.start_s for span in record.spans if span.stage == "evaluation"]
    if not training_starts or not any(training_starts[0] < start < training_starts[-1] for start in evaluation_starts):
        return 0.0
    evaluating_s = stage_totals(record, "evaluation").seconds
    return evaluating_s / (evaluating_s + stage_totals(record, "training").seconds)


def has_short_epochs(record: Record) -> bool:
    """Whether a rerun times whole epochs, with what happens between them."""
    loader = main_loader(record)
    if loader is None or loader.passes < LEAST_EPOCHS:
        return False
    return _looping_s(record) / loader.passes <= SHORT_EPOCH_S or loader.batches / loader.passes <= SHORT_EPOCH_STEPS


def evaluates_often(record: Record) -> bool:
    """Whether a rerun can time training and evaluation together, from one evaluation to the next."""
    evaluations = sum(earlier and not later for earlier, later in pairwise(record.steps.training))
    return evaluations >= LEAST_EPOCHS and _looping_s(record) / evaluations <= SHORT_CYCLE_S


def _looping_s(record: Record) -> float:
    return sum(stage_totals(record, stage).seconds for stage in ("training", "evaluation"))


def recompile_s_per_step(record: Record) -> float:
    """Return the run's time in recompiles, spread over all of its steps. The first compile is left out."""
    steps = whole(record).steps
    return record.compiling.recompile_s / steps if record.compiling and steps else 0.0


def loop_speedup(training_speedup: float, unchanged_share: float) -> float:
    """Amdahl's law."""
    return 1 / (unchanged_share + (1 - unchanged_share) / training_speedup)


def with_evaluation(before: Arm, after: Arm, unchanged_share: float) -> tuple[Arm, Arm]:
    """Add the same evaluation to the phases and the epoch of both sides, as `loop_speedup` counts it."""
    evaluation_s = unchanged_share / (1 - unchanged_share) / before.throughput  # for each training sample

    def extend(arm: Arm) -> Arm:
        epoch_s = arm.epoch_s and arm.epoch_s * (1 + evaluation_s * arm.throughput)
        return replace(arm, phases={**arm.phases, EVALUATION: evaluation_s}, epoch_s=epoch_s)

    return extend(before), extend(after)


def first_model_steps(record: Record) -> int | None:
    """Return the steps of a sweep's first model, if the models differ in speed and it has enough steps to be timed.

    Reruns end there. Otherwise the faster side would be timed on other models than the slower.
    """
    steps_s = [model.step_s for model in record.models if model.step_s]
    if not steps_s or max(steps_s) < UNLIKE_MODELS * min(steps_s):
        return None
    steps = record.models[0].steps
    return steps if steps >= LEAST_MODEL_STEPS else None
