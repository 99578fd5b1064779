"""Questions about CUDA that never set it up. Owns `torch.cuda`'s private API."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nbgpudiag.runtime import allocator

_native: Any = torch._C

# Every `torch.cuda.synchronize()` goes through this attribute, even if the program imported the function by name.
SYNCHRONIZE = (_native, "_cuda_synchronize")
EMPTY_CACHE = (_native, "_cuda_emptyCache")  # likewise. It frees memory, for which CUDA waits for the GPU


def active_device() -> int | None:
    """The index of the current GPU, or None unless the user's code has set that GPU up."""
    if not torch.cuda.is_initialized():
        return None
    index = torch.cuda.current_device()
    return index if _native._cuda_hasPrimaryContext(index) else None


def used_devices() -> list[int]:
    """The GPUs on which PyTorch has reserved memory."""
    if not torch.cuda.is_initialized():
        return []
    return [index for index in range(torch.cuda.device_count()) if _has_reserved_memory(index)]


def has_context(index: int) -> bool:
    """Whether the user's code has set this GPU up."""
    is_there = torch.cuda.is_initialized() and index < torch.cuda.device_count()
    return bool(is_there and _native._cuda_hasPrimaryContext(index))


def _has_reserved_memory(index: int) -> bool:
    if not has_context(index):
        return False
    stats = allocator.read_stats(index)
    return stats is None or stats.reserved_peak_bytes > 0  # a pluggable allocator does not say


def graph_capture_check() -> Callable[[], bool]:
    """The native function that says whether a CUDA graph is being captured. CPU builds of PyTorch lack it."""
    check: Callable[[], bool] = _native._cuda_isCurrentStreamCapturing
    return check
