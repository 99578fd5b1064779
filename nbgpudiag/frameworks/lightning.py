"""PyTorch Lightning, under both of its package names."""

from __future__ import annotations

from nbgpudiag.frameworks.framework import Arguments, Framework, keyword

_PRECISIONS = {False: "32-true", "float16": "16-mixed", "bfloat16": "bf16-mixed"}


def _precision(half_type: bool | str) -> Arguments:
    return {"precision": f'"{_PRECISIONS[half_type]}"'}


LIGHTNING = Framework(
    name="Lightning",
    packages=("lightning", "pytorch_lightning"),
    support_packages=("lightning_fabric", "lightning_utilities"),
    settings_call="Trainer",
    settings={
        "amp": _precision,
        "cudnn_benchmark": keyword("benchmark"),
        "device": lambda device: {"accelerator": f'"{device}"'},
    },
)
