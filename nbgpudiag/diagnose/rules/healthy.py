"""`gpu-bound` and `cpu-bound`: the verdict for a loop that mostly computes, and in which no rule found a problem."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.health import MIN_BUSY_SHARE, is_mostly_computing
from nbgpudiag.diagnose.matrix_share import most_saved_share
from nbgpudiag.diagnose.precision_advice import MIN_SAVED_SHARE
from nbgpudiag.diagnose.thresholds import AMPERE, VOLTA
from nbgpudiag.diagnose.wording import displayed_busy_share
from nbgpudiag.record.model import COMPUTE_PHASES
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import duration, percent
from nbgpudiag.record.vocabulary import FindingKind

MIN_FEEDING_SHARE = 0.05  # in loading and copying; a smaller gain would be lost in the noise between two runs

_IN_BFLOAT16 = 'with torch.autocast("cuda", dtype=torch.bfloat16):\n    loss = ...'
_IN_FLOAT16 = (
    'with torch.autocast("cuda", dtype=torch.float16):\n    loss = ...\n'
    "# In training, float16 also needs a torch.amp.GradScaler."
)


def healthy(context: Context) -> Finding | None:
    """Name the GPU, or the CPU where there is no GPU, as the limit, and say what could still help."""
    if not is_mostly_computing(context):
        return None
    loop = context.loop
    compute_share = loop.share(*COMPUTE_PHASES)
    evidence = (
        f"Of each {duration(loop.step_s)} step, {percent(compute_share)} is the model's own computation "
        f"and {percent(loop.share('data'))} is waiting for data."
    )
    if context.record.on_gpu:
        return _gpu_bound(context, evidence)
    return Finding(
        FindingKind.CPU_BOUND,
        title="The loop is healthy: with no GPU, the CPU's computation is the limit",
        evidence=evidence,
        advice="No GPU is available here. A GPU, more cores or a smaller model would make it faster.",
        share=compute_share,
        location=context.record.model.called_at,
    )


def _gpu_bound(context: Context, evidence: str) -> Finding:
    loop = context.loop
    model = context.record.model
    location = model.called_at
    command = None
    try_first = "Try" if model.compiled or context.record.compiling else "Try torch.compile, or"
    if loop.share("other") > loop.share(*COMPUTE_PHASES):
        advice = "Most of the card's work is outside the model, such as augmentation or metrics: trace the kernels."
        location = None  # the host only queues that work, so its samples do not say where it comes from
    elif context.card_is_older_than(VOLTA):
        advice = "This card has no tensor cores, and is too old for torch.compile. Try a faster card."
    elif model.autocast:
        advice = f"{try_first} a faster card."
    elif most_saved_share(context.record, halves_tensors=True) < MIN_SAVED_SHARE:
        advice = f"Little of its work is matrix arithmetic, which tensor cores speed up. {try_first} a faster card."
    else:
        advice = f"{try_first} mixed precision, which changes the numerics."
        command = _IN_FLOAT16 if context.card_is_older_than(AMPERE) else _IN_BFLOAT16
    title = "The loop is healthy: the GPU is the limit"
    busy = displayed_busy_share(context)
    if busy >= MIN_BUSY_SHARE:  # or else NVML has missed work that CUDA events saw
        title += f", and busy for {percent(busy)} of the loop"
    return Finding(
        FindingKind.GPU_BOUND,
        title=title,
        evidence=evidence,
        advice=f"{_advise_on_feeding(context)} {advice}",
        share=context.busy,
        location=location,
        command=command,
    )


def _advise_on_feeding(context: Context) -> str:
    feeding_share = context.loop.share("data", "transfer")
    if feeding_share >= MIN_FEEDING_SHARE:
        return f"Faster loading and copying could gain {percent(feeding_share)} at most."
    return "More workers or pinned memory will not help."
