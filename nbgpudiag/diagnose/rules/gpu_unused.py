"""`gpu-unused`: the model runs on the CPU of a machine that has a GPU."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.model import COMPUTE_PHASES
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import percent
from nbgpudiag.record.vocabulary import FindingKind


def gpu_unused(context: Context) -> Finding | None:
    """Report a model on the CPU beside a GPU, and say why if PyTorch cannot use that GPU."""
    record = context.record
    no_cuda_reason = record.machine.no_cuda_reason
    has_gpu = bool(record.cards or no_cuda_reason)
    if record.model.device != "cpu" or not has_gpu:
        return None

    share = context.loop.share(*COMPUTE_PHASES) if context.loop.steps else None
    evidence = "The model's weights are on the CPU"
    if share:
        evidence += f", which computes for {percent(share)} of the loop's time"
    if no_cuda_reason:
        return Finding(
            FindingKind.GPU_UNUSED,
            title="PyTorch cannot use this machine's GPU",
            evidence=f"This machine has a GPU, but {no_cuda_reason}. {evidence}.",
            advice=_advise_on_setup(no_cuda_reason),
            share=share,
            location=record.model.called_at,
        )
    return Finding(
        FindingKind.GPU_UNUSED,
        title=f"The model runs on the CPU, and the GPU ({record.cards[0].name}) is not used",
        evidence=f"{evidence}.",
        advice="Move the model to the GPU before you make the optimizer, and move each batch there too.",
        share=share,
        location=record.model.called_at,
        command='model = model.to("cuda")\nx, y = x.to("cuda"), y.to("cuda")  # in the loop',
    )


def _advise_on_setup(no_cuda_reason: str) -> str:
    if "CUDA_VISIBLE_DEVICES" in no_cuda_reason:
        return "Unset CUDA_VISIBLE_DEVICES, or start a job that asks for a GPU, and restart the kernel."
    return "Install a build of PyTorch for this driver's CUDA version (see pytorch.org), and restart the kernel."
