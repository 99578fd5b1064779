"""`needless-checkpointing`: activations are recomputed although they would fit."""

from __future__ import annotations

from nbgpudiag.diagnose import avoidable, recomputing
from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.model import Location
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted, duration, percent, size
from nbgpudiag.record.vocabulary import FindingKind

# Of the loop's time, which gains 1.15 times. Recomputing a whole model costs only about a quarter of its step.
MIN_SHARE = 0.13

# By a text in the user's line. The first that is there counts.
_FIXES = {
    "gradient_checkpointing_enable": "model.gradient_checkpointing_disable()",
    "activation_checkpointing_enable": "model.activation_checkpointing_disable()",
    "apply_activation_checkpointing": "# Leave this call out, and make the model again.",
    "checkpoint_wrapper": "block  # for checkpoint_wrapper(block)",
    "gradient_checkpointing": "gradient_checkpointing=False",
    "activation_checkpointing": "activation_checkpointing=False",
    "prepare_model_for_kbit_training": "prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)",
    "set_grad_checkpointing": "model.set_grad_checkpointing(False)",
    "checkpoint_sequential": "x = layers(x)  # for x = checkpoint_sequential(layers, segments, x)",
    "checkpoint(": "x = block(x)  # for x = checkpoint(block, x)",
}


def needless_checkpointing(context: Context) -> Finding | None:
    """Report recomputation that takes a notable time, if the memory that it saves is not needed."""
    record = context.record
    recomputation = record.recomputation
    if recomputation is None or not recomputing.surely_fits(context):
        return None
    step_s = recomputing.step_s(context)
    share = avoidable.gained_share(context, step_s)
    if share < MIN_SHARE:
        return None
    location = recomputation.enabled_at or next(iter(recomputation.called_at), None)
    memory = "The GPU" if record.on_gpu else "The job"
    return Finding(
        FindingKind.NEEDLESS_CHECKPOINTING,
        title=f"Recomputing activations takes {percent(share)} of the loop's time, although they would fit in memory",
        evidence=(
            f"The backward pass repeats the forward pass of {counted(recomputation.checkpoints, 'checkpoint')}, which "
            f"takes {duration(step_s)} of each {duration(context.training.step_s)} step. Keeping the activations "
            f"would take about {size(recomputation.saved_bytes)} more. {memory} has "
            f"{size(recomputing.free_bytes(record))} to spare."
        ),
        advice=(
            "Turn activation checkpointing off: the gradients stay the same. You will need it again for a batch, "
            "a sequence or a model that no longer fits."
        ),
        share=share,
        location=location,
        command=_fix(location),
    )


def _fix(location: Location | None) -> str | None:
    source = location.source if location else ""
    return next((fix for text, fix in _FIXES.items() if text in source), None)
