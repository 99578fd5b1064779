"""What can be known about a cell's reruns before the click: where they run, what they move, how long they take."""

from __future__ import annotations

import sys
from typing import NamedTuple

import torch

from nbgpudiag.record.model import Card, Record
from nbgpudiag.sandbox.copying.copy import modules_to_import
from nbgpudiag.sandbox.process import landlock
from nbgpudiag.sandbox.state.process import has_compiled_code
from nbgpudiag.sandbox.state.start import Start

CONTEXT_BYTES = 600 * 2**20  # a second CUDA context with its libraries' kernels
# Measured on a two-core virtual machine, with a margin.
PROCESS_S = 6.0  # a process's start, with PyTorch
MODULE_S = 0.004  # each further module
COPY_BYTES_PER_S = 0.5 * 2**30
TORCH_MODULES = 1500  # PyTorch's own, which `PROCESS_S` covers
COMPILE_S = 10.0  # for each rerun: tracing again, with the compiler's cache on disk warm


class Costs(NamedTuple):
    startup_s: float  # once
    each_s: float  # for each rerun, before the cell begins


def gpu_of(record: Record) -> int | None:
    """The index of the GPU that the model is on."""
    return torch.device(record.model.device).index or 0 if record.on_gpu and record.model.device else None


def _card(record: Record) -> Card | None:
    return next((card for card in record.cards if card.index == gpu_of(record)), None)


def kernel_reason(record: Record, start: Start) -> str | None:
    """Why the cell can be rerun only inside the kernel, if that is known."""
    card = _card(record)
    if card and card.exclusive:
        return "The GPU admits only one process"
    if sys.platform != "linux":
        return "A second process is used only on Linux"
    return start.needs.kernel


def is_confined() -> bool:
    """Whether the system can confine a rerun's process."""
    return landlock.version() > 0


def must_park(record: Record, start: Start, growth: float) -> bool:
    """Whether the rerun is expected not to fit beside the kernel's tensors. Its activations grow by `growth`."""
    gpu = gpu_of(record)
    if gpu is None or not record.model.gpu_peak_bytes or not torch.cuda.is_initialized():
        return False
    lasting_bytes = _lasting_bytes(record)
    needed_bytes = lasting_bytes + (record.model.gpu_peak_bytes - lasting_bytes) * growth
    if not kernel_reason(record, start):
        needed_bytes += CONTEXT_BYTES
    return bool(0 < needed_bytes - _room_bytes(gpu) < torch.cuda.memory_allocated(gpu)) or cannot_fit_beside(record)


def cannot_fit_beside(record: Record) -> bool:
    """Whether even the weights and the optimizer's state have no room for a second copy."""
    gpu = gpu_of(record)
    return gpu is not None and torch.cuda.is_initialized() and _lasting_bytes(record) > _room_bytes(gpu)


def _lasting_bytes(record: Record) -> int:
    return min([span.gpu_bytes for span in record.spans if span.gpu_bytes] or [0])


def _room_bytes(gpu: int) -> int:
    """What is free on the GPU once PyTorch's cache is emptied."""
    return int(torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu))


def costs(record: Record, start: Start) -> Costs:
    """Estimates, on the safe side."""
    copying_s = (start.outline.data_bytes if start.outline else 0) / COPY_BYTES_PER_S
    further_modules = max(0, len(modules_to_import(start.cell.namespace)) - TORCH_MODULES)
    startup_s = max(PROCESS_S + further_modules * MODULE_S + copying_s, start.needs.startup_s)
    compiling_s = COMPILE_S if has_compiled_code() else 0.0
    return Costs(startup_s, copying_s / 4 + compiling_s)
