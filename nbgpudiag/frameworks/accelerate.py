"""Hugging Face Accelerate, alone or under the Trainer."""

from nbgpudiag.frameworks.framework import Framework
from nbgpudiag.frameworks.parts import CHECKPOINTS, LOGGING, METRICS, Part

ACCELERATE = Framework(
    name="Accelerate",
    packages=("accelerate",),
    shared_state_classes=(
        "accelerate.state.PartialState",
        "accelerate.state.AcceleratorState",
        "accelerate.state.GradientState",
    ),
    machine_probing_modules=("accelerate.utils.environment",),
    dispatchers={r"accelerate/accelerator\.py:log": "tracker"},
    parts=(
        Part(
            CHECKPOINTS,
            "Save less often: once an epoch, or every few minutes.",
            "if step % 1000 == 0:\n    accelerator.save_state(...)",
            frames=r"accelerate/accelerator\.py:save(_state|_model)?",
        ),
        Part(
            LOGGING,
            "Log less often, and keep the values in tensors until then.",
            "if step % 50 == 0:\n    accelerator.log(...)",
            frames=r"accelerate/accelerator\.py:log",
        ),
        Part(
            METRICS,
            "Keep each process's results in tensors, and gather them once, after the loop.",
            frames=r"accelerate/accelerator\.py:gather_for_metrics",
        ),
    ),
    gpu_command="accelerator = Accelerator(cpu=False)\nmodel, optimizer, loader = accelerator.prepare(...)",
    precision_command='Accelerator(..., mixed_precision="bf16")',
)
