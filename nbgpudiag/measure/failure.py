"""Describing the exception that ended the user's code."""

from __future__ import annotations

import re
import traceback
from types import FrameType

from nbgpudiag.errors import describe_error
from nbgpudiag.record.model import Failure
from nbgpudiag.runtime import user_code

# As PyTorch's CUDA and CPU allocators word it.
_ALLOCATION = re.compile(r"[Tt]ried to allocate (\d+(?:\.\d+)?) (bytes|KiB|MiB|GiB)")
_UNIT_BYTES = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}

# The phase that a frame of each PyTorch module stands for. The first that occurs in a traceback wins, since a
# transform in a DataLoader is a module too, checkpointing runs modules in the backward pass, and so on.
_PHASE_OF_MODULE = (
    ("torch.utils.data.", "data"),
    ("torch.autograd.graph", "backward"),
    ("torch.nn.modules.", "forward"),
    ("torch.optim.", "optimizer"),
)


def describe_failure(error: BaseException) -> Failure:
    """Plain data that keeps neither the traceback nor any variable of the user's alive."""
    type_name = type(error).__name__
    message = describe_error(error).removeprefix(type_name).removeprefix(": ")
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return Failure(
        type=type_name,
        message=message,
        phase=_phase(frames),
        location=user_code.raised_at(error),
        requested_bytes=_requested_bytes(message),
    )


def _phase(frames: list[FrameType]) -> str | None:
    modules = {str(frame.f_globals.get("__name__")) for frame in frames}
    for prefix, phase in _PHASE_OF_MODULE:
        if any(module.startswith(prefix) for module in modules):
            return phase
    return None


def _requested_bytes(message: str) -> int | None:
    match = _ALLOCATION.search(message)
    if match is None:
        return None
    amount, unit = match.groups()
    return round(float(amount) * _UNIT_BYTES[unit])
