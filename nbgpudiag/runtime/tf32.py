"""Reading and setting TF32, for which PyTorch has two interfaces. Their getters raise while the two disagree."""

from __future__ import annotations

from typing import Any

import torch

FIRST_CAPABILITY = (8, 0)  # Ampere's compute capability; earlier GPUs have no TF32

_backends: Any = torch.backends
_HAS_NEW_INTERFACE = hasattr(_backends, "fp32_precision")  # whose getters never raise


def is_supported(device: torch.device) -> bool:
    """Whether this is a GPU with TF32 in hardware. Asking about a GPU initializes CUDA."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= FIRST_CAPABILITY


def is_on_for_products() -> bool:
    """Whether matrix products may use TF32. By default they do not."""
    if _HAS_NEW_INTERFACE:
        return bool(_backends.cuda.matmul.fp32_precision == "tf32")
    return bool(_backends.cuda.matmul.allow_tf32)


def is_on_for_cudnn() -> bool:
    """Whether convolutions may use TF32. By default they do."""
    if _HAS_NEW_INTERFACE:
        return bool(_backends.cudnn.conv.fp32_precision == "tf32")
    return bool(_backends.cudnn.allow_tf32)


def switch(enabled: bool) -> None:
    """Set TF32 for products and for cuDNN, through both interfaces."""
    torch.set_float32_matmul_precision("high" if enabled else "highest")
    _backends.cudnn.allow_tf32 = enabled
    if _HAS_NEW_INTERFACE:
        # The older interface can leave an operator at "none", which inherits the user's general setting.
        for operator in (_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn):
            operator.fp32_precision = "tf32" if enabled else "ieee"
