"""Mistakes: the loop does not do what its author meant it to."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.model import COMPUTE_PHASES
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted, duration, percent
from nbgpudiag.record.vocabulary import FindingKind

_SWITCHES = {
    "anomaly detection": (
        "records a stack trace for every operation and checks every gradient",
        "Call torch.autograd.set_detect_anomaly(False), or remove detect_anomaly, once the bug is found.",
    ),
    "CUDA_LAUNCH_BLOCKING": (
        "makes Python wait for every single GPU operation",
        "Remove the variable and restart the kernel: CUDA reads it only at start-up.",
    ),
    "PYTORCH_NO_CUDA_MEMORY_CACHING": (
        "asks the driver for the memory of every tensor",
        "Remove the variable and restart the kernel.",
    ),
    "tracemalloc": ("records every allocation that Python makes", "Call tracemalloc.stop()."),
}


def gpu_unused(case: Context) -> Finding | None:
    record, reason = case.record, case.record.machine.no_cuda_reason
    if record.model.device != "cpu" or not (record.cards or reason):
        return None
    share = case.loop.share(*COMPUTE_PHASES) if case.loop.steps else None
    evidence = "The model's weights are on the CPU" + (
        f", which computes for {percent(share)} of the time." if share else "."
    )
    if not reason:
        return Finding(
            FindingKind.GPU_UNUSED,
            f"The model runs on the CPU, and the GPU ({record.cards[0].name}) is not used",
            evidence,
            "Move the model to the GPU before you make the optimizer, and move each batch there too.",
            share,
            record.model.called_at,
            'model = model.to("cuda")\nx, y = x.to("cuda"), y.to("cuda")  # in the loop',
        )
    advice = (
        "Unset CUDA_VISIBLE_DEVICES, or start a job that asks for a GPU, and restart the kernel."
        if "CUDA_VISIBLE_DEVICES" in reason
        else "Install a build of PyTorch for this driver's CUDA version (see pytorch.org), and restart the kernel."
    )
    evidence = f"This machine has a GPU, but {reason}. {evidence}"
    return Finding(
        FindingKind.GPU_UNUSED, "PyTorch cannot use this machine's GPU", evidence, advice, share, record.model.called_at
    )


def unused_batch(case: Context) -> Finding | None:
    loader = next((loader for loader in case.record.loaders if loader.unused), None)
    if loader is None:
        return None
    drawn = f"{loader.used_at} draws" if loader.used_at else "The loop draws"
    each = f" of {counted(loader.batch_size, 'sample')}" if loader.batch_size else ""
    return Finding(
        FindingKind.UNUSED_BATCH,
        "The loop draws batches, but trains on something else",
        f"{drawn} batches{each}. Over several steps, nothing from them reached the model or the loss.",
        "Pass the loop's own batch to the model and the loss. Check the variable names: "
        "you may be training on the whole data set, or on one old batch, at every step.",
        None,
        case.record.model.called_at or loader.used_at,
    )


def debug_mode(case: Context) -> Finding | None:
    clues = [clue for clue in case.record.clues if clue.kind == "debug" and clue.name in _SWITCHES]
    if not clues:
        return None
    name, (effect, advice) = clues[0].name, _SWITCHES[clues[0].name]
    evidence = f"While the loop ran, {name} was on. It {effect}."
    if case.loop.steps:
        evidence += f" A step takes {duration(case.loop.step_s)} with it."
    if clues[1:]:
        evidence += f" Also on: {', '.join(clue.name for clue in clues[1:])}."
    return Finding(
        FindingKind.DEBUG_MODE, f"A debugging mode slows every step: {name}", evidence, advice, None, clues[0].location
    )
