"""`evaluation`: evaluation takes more of the loop than its purpose needs."""

from __future__ import annotations

from itertools import pairwise

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.samples import top_line
from nbgpudiag.record.model import Loader, Location, Record
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import number, percent
from nbgpudiag.record.vocabulary import FindingKind

MIN_SHARE = 0.3  # of the loop; a usual split, evaluated once an epoch, stays below
MIN_TRAINING_STEPS = 3  # with fewer, the cell is there to evaluate
FAIR_SAMPLE_RATIO = 0.5  # evaluation samples for each training sample; usual splits hold out a tenth to a third
USUAL_SAMPLE_RATIO = 1 / 3  # the largest of those splits
TOO_OFTEN_SAMPLE_RATIO = 1.0  # above this, more samples are evaluated than trained on
MIN_PASSES = 3  # one evaluation before training and one after are not too often, however large
MAX_FREQUENT_SHARE = 0.15  # of the loop; below a major cause, since how much to evaluate is partly a matter of taste
MIN_EXCESS_SHARE = 1 / 3  # of the evaluation's time; a smaller excess may be the ordinary cost of metrics
MOSTLY_LOADING_SHARE = 0.5  # of the evaluation's time; from there, no other fix could gain as much


def evaluation(context: Context) -> Finding | None:
    """Report evaluation that runs too often, or whose samples cost too much.

    An evaluation sample needs no backward pass, so it should cost no more than a training sample.
    """
    if context.training.steps < MIN_TRAINING_STEPS:
        return None
    evaluation_s = context.evaluation.seconds
    evaluation_share = context.share(evaluation_s)
    loader = _evaluation_loader(context.record)
    sample_ratio = _sample_ratio(context)
    is_repeated = loader is None or loader.passes >= MIN_PASSES
    is_too_often = sample_ratio > TOO_OFTEN_SAMPLE_RATIO and is_repeated
    fair_ratio = FAIR_SAMPLE_RATIO if is_too_often else sample_ratio
    excess_s = evaluation_s - context.training.seconds * fair_ratio
    if evaluation_share < MIN_SHARE or excess_s < MIN_EXCESS_SHARE * evaluation_s:
        # Evaluation that is merely frequent may still add up with other small causes.
        if sample_ratio <= FAIR_SAMPLE_RATIO or _passes(context.record, loader) < MIN_PASSES:
            return None
        is_too_often = True
        excess_s = evaluation_s * (1 - USUAL_SAMPLE_RATIO / sample_ratio)
        excess_s = min(excess_s, MAX_FREQUENT_SHARE * context.loop.seconds)

    if is_too_often:
        evidence = _describe_frequency(sample_ratio, loader)
        advice = "Evaluate less often, or on a smaller part of the data."
    else:
        evidence = _describe_cost(context, sample_ratio)
        advice = _advise_on_cost(context, loader)
    return Finding(
        FindingKind.EVALUATION,
        title=f"Evaluation takes {percent(evaluation_share)} of the loop's time",
        evidence=evidence,
        advice=advice,
        share=context.share(excess_s),
        location=_evaluation_line(context.record, loader),
    )


def _evaluation_loader(record: Record) -> Loader | None:
    loaders = [loader for loader in record.loaders if not loader.training]
    return max(loaders, key=lambda loader: loader.batches, default=None)


def _passes(record: Record, loader: Loader | None) -> int:
    """Return how often evaluation began. Without a loader this is a lower bound, as a span may hold several passes."""
    if loader:
        return loader.passes
    stages = [span.stage for span in record.spans]
    return sum(earlier != "evaluation" and later == "evaluation" for earlier, later in pairwise(stages))


def _sample_ratio(context: Context) -> float:
    """Return the evaluation samples for each training sample, or the ratio of steps if samples were not counted."""
    trained = context.training
    evaluated = context.evaluation
    if trained.samples and evaluated.samples:
        return evaluated.samples / trained.samples
    return evaluated.steps / trained.steps


def _describe_frequency(sample_ratio: float, loader: Loader | None) -> str:
    evidence = f"It goes through {number(sample_ratio)} samples for each one that is trained on"
    if loader:
        evidence += f", in {loader.passes} passes"
    return f"{evidence}."


def _describe_cost(context: Context, sample_ratio: float) -> str:
    sample_share = sample_ratio / (1 + sample_ratio)
    cost_ratio = context.evaluation.seconds / context.training.seconds / sample_ratio
    return (
        f"It has {percent(sample_share)} of the samples, "
        f"and each costs {number(cost_ratio)} times as much as a training sample."
    )


def _advise_on_cost(context: Context, loader: Loader | None) -> str:
    if context.evaluation.share("data") > MOSTLY_LOADING_SHARE:
        return "It waits for data: give its DataLoader the same workers as the training one."
    training_batch_size = context.batch_size or 0
    if loader and loader.batch_size and loader.batch_size < training_batch_size:
        return f"Its batch size is {loader.batch_size}: make it at least as large as in training."
    return "Evaluate under torch.no_grad(), on whole batches, and compute metrics once at the end."


def _evaluation_line(record: Record, loader: Loader | None) -> Location | None:
    if loader and loader.used_at:
        return loader.used_at
    return top_line(sample for sample in record.samples if sample.stage == "evaluation")
