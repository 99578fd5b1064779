"""Hugging Face Accelerate, alone or under the Trainer."""

from nbgpudiag.frameworks.framework import Framework

ACCELERATE = Framework(
    name="Accelerate",
    packages=("accelerate",),
    shared_state_classes=(
        "accelerate.state.PartialState",
        "accelerate.state.AcceleratorState",
        "accelerate.state.GradientState",
    ),
    machine_probing_modules=("accelerate.utils.environment",),
)
