"""Time that goes to things other than training: the user's own lines, and evaluation."""

from __future__ import annotations

import re
from dataclasses import replace

from nbgpudiag.diagnose.context import MANY_CALLS, Context, by_line, seconds_of, top_line
from nbgpudiag.record.model import COMPUTE_PHASES, LineSample
from nbgpudiag.record.results import Finding
from nbgpudiag.record.totals import stage_totals
from nbgpudiag.record.units import duration, number, percent
from nbgpudiag.record.vocabulary import FindingKind

NOTABLE_LINE = 0.05  # of the loop; smaller lines are the ordinary cost of a Python loop
OUTSIDE_SHARE = 0.5
EVALUATION_SHARE = 0.3
EVALUATION_SAMPLES = 0.5  # for each training sample; usual splits hold out a tenth to a third
_TRAINERS = ("lightning", "pytorch_lightning", "transformers", "accelerate", "ignite", "fastai", "import")
_HOST_ONLY = ("numpy", "scipy", "sklearn", "pandas", "PIL", "cv2", "matplotlib")
_ADVICE = (
    (r"matplotlib|plt\.|plot|display|clear_output", "Draw less often, or once after the loop."),
    (r"checkpoint|save|dump|state_dict", "Save less often: once an epoch, or every few minutes."),
    (r"tqdm|tensorboard|wandb|mlflow|logg|print|write|flush", "Log less often, such as every 50 steps."),
    (r"empty_cache|gc\.collect", "Remove this call: PyTorch reuses freed memory by itself."),
    (
        r"randperm|shuffle|permutation|choice",
        "Shuffle once an epoch, or draw just the rows that you need (torch.randint).",
    ),
)


def _own_samples(case: Context) -> list[LineSample]:
    """Leaves out lines that mostly make many synchronizing calls, which is another finding."""
    syncing = {call.location for call in case.calls("sync") if call.count >= MANY_CALLS * case.loop.steps}
    between = [s for s in case.samples if s.phase == "other" and s.location and s.location not in syncing]
    return [s for s in between if s.activity not in _TRAINERS or _is_chore(s)]


def _is_chore(sample: LineSample) -> bool:
    return sample.location is not None and bool(re.search(r"save_|\.log\w*\(", sample.location.source))


def _scale(case: Context) -> float:
    """From sampled seconds between the phases to seconds in which they held the GPU up."""
    sampled_s = seconds_of(sample for sample in case.samples if sample.phase == "other")
    return case.idle_s("other") / sampled_s if sampled_s else 0.0


def own_work_s(case: Context) -> float:
    """Time between the phases that goes to a few lines of the user's."""
    lines = (seconds * _scale(case) for _, seconds in by_line(_own_samples(case))[:8])
    return sum(seconds for seconds in lines if case.share(seconds) >= NOTABLE_LINE)


def _within_model(case: Context) -> list[LineSample]:
    """Lines of the forward pass that plainly do not launch GPU work."""
    return [
        sample
        for sample in case.samples
        if case.record.on_gpu and sample.phase == "forward" and sample.location
        if sample.activity in _HOST_ONLY
        or (not sample.activity and re.search(r"\b(np\.|cv2\.|sleep\()", sample.location.source))
    ]


def within_model_s(case: Context) -> float:
    return min(seconds_of(_within_model(case)), case.idle_s(*COMPUTE_PHASES))


def _advice(samples: list[LineSample], otherwise: str) -> str:
    line = top_line(samples)
    text = " ".join({*(sample.activity for sample in samples if sample.location == line), line.source if line else ""})
    return next((advice for pattern, advice in _ADVICE if re.search(pattern, text)), otherwise)


def host_code(case: Context) -> Finding | None:
    scale, samples = _scale(case), _own_samples(case)
    samples = [replace(sample, seconds=sample.seconds * scale) for sample in samples if not sample.loading]
    if inside := _within_model(case):
        scale = within_model_s(case) / seconds_of(inside)
        samples += [replace(sample, seconds=sample.seconds * scale) for sample in inside]
    lines = [(line, seconds) for line, seconds in by_line(samples) if case.share(seconds) >= NOTABLE_LINE]
    if not lines:
        return None
    share = case.share(sum(seconds for _, seconds in lines))
    subject = "one line of yours" if len(lines) == 1 else f"{len(lines)} lines of yours"
    line_s, step_s = case.per_step(lines[0][1]), case.judged.step_s
    evidence = f"This line takes {duration(line_s)} of each {duration(step_s)} step, on average"
    evidence += "".join(f"; {line} takes {duration(case.per_step(seconds))}" for line, seconds in lines[1:3])
    return Finding(
        FindingKind.HOST_CODE,
        f"{case.waiter} waits {percent(share)} of the time for {subject}",
        evidence + ". That is time on the CPU in which nothing is trained.",
        _advice(samples, "Do this less often, once before the loop, or on whole batches with torch operations."),
        share,
        lines[0][0],
    )


def outside_loop(case: Context) -> Finding | None:
    """Lines before the first step or after the last. Imports and PyTorch's start-up are paid only once."""
    record = case.record
    samples = [
        sample
        for sample in record.samples
        if sample.stage == "outside" and sample.phase == "other" and sample.location
        if sample.activity not in (*_TRAINERS, "torch", "torchvision")
    ]
    seconds = min(seconds_of(samples), stage_totals(record, "outside").seconds)
    if seconds < max(1.0, OUTSIDE_SHARE * record.wall_s):
        return None
    return Finding(
        FindingKind.HOST_CODE,
        f"Code outside the training loop takes {percent(seconds / record.wall_s)} of the cell's time",
        f"This line takes {duration(by_line(samples)[0][1])}; the loop itself takes {duration(case.loop.seconds)}.",
        "Move it to a cell of its own, so that it runs once, or keep its result on disk.",
        seconds / record.wall_s,
        top_line(samples),
    )


def evaluation(case: Context) -> Finding | None:
    """An evaluation sample needs no backward pass, so it should cost no more than a training sample."""
    trained, checked = case.training, case.evaluation
    if trained.steps < 3 or case.share(checked.seconds) < EVALUATION_SHARE:
        return None
    counted_samples = trained.samples and checked.samples
    ratio = checked.samples / trained.samples if counted_samples else checked.steps / trained.steps
    loader = max((one for one in case.record.loaders if not one.training), key=lambda one: one.batches, default=None)
    too_often = ratio > 2 * EVALUATION_SAMPLES and (loader.passes >= 3 if loader else True)
    excess_s = checked.seconds - trained.seconds * (EVALUATION_SAMPLES if too_often else ratio)
    if excess_s < checked.seconds / 3:
        return None
    if too_often:
        evidence = f"It goes through {number(ratio)} samples for each one that is trained on"
        evidence += f", in {loader.passes} passes." if loader else "."
        advice = "Evaluate less often, or on a smaller part of the data."
    else:
        evidence = f"It has {percent(ratio / (1 + ratio))} of the samples, and each costs "
        evidence += f"{number(checked.seconds / trained.seconds / ratio)} times as much as a training sample."
        advice = "Evaluate under torch.no_grad(), on whole batches, and compute metrics once at the end."
        if checked.share("data") > 0.5:
            advice = "It waits for data: give its DataLoader the same workers as the training one."
        elif loader and loader.batch_size and loader.batch_size < (case.batch_size or 0):
            advice = f"Its batch size is {loader.batch_size}: make it at least as large as in training."
    share = case.share(checked.seconds)
    where = (loader and loader.used_at) or top_line(s for s in case.record.samples if s.stage == "evaluation")
    return Finding(
        FindingKind.EVALUATION,
        f"Evaluation takes {percent(share)} of the time",
        evidence,
        advice,
        case.share(excess_s),
        where,
    )
