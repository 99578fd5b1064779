"""What can be known about a cell's reruns before the click: where they run, what they move, how long they take."""

from __future__ import annotations

import math
import sys
from typing import NamedTuple

import torch

from nbgpudiag.record.model import Gpu, Record
from nbgpudiag.sandbox.copying.definitions import top_level_package
from nbgpudiag.sandbox.copying.imports import packages_in
from nbgpudiag.sandbox.process import landlock
from nbgpudiag.sandbox.state.cell_start import CellStart
from nbgpudiag.sandbox.state.process_state import has_compiled_code

CONTEXT_BYTES = 600 * 2**20  # a second CUDA context with its libraries' kernels
# Measured on a two-core virtual machine, with a margin.
PROCESS_S = 6.0  # a process's start, with PyTorch
MODULE_S = 0.004  # each further module
COPY_BYTES_PER_S = 0.5 * 2**30
LOADING_SHARE = 0.25  # of the time to write the copy, for each rerun to load it
TORCH_MODULES = 1500  # PyTorch's own, which `PROCESS_S` covers
COMPILE_S = 10.0  # for each rerun: tracing again, with the compiler's cache on disk warm


class Costs(NamedTuple):
    startup_s: float  # once
    each_s: float  # for each rerun, before the cell begins


def gpu_of(record: Record) -> int | None:
    """The index of the GPU that the model is on, or None if it is on none."""
    if not record.on_gpu or not record.model.device:
        return None
    return torch.device(record.model.device).index or 0


def _card(record: Record) -> Gpu | None:
    return next((card for card in record.cards if card.index == gpu_of(record)), None)


def kernel_reason(record: Record, start: CellStart) -> str | None:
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


def must_park(record: Record, start: CellStart, growth: float) -> bool:
    """Whether the rerun is expected not to fit beside the kernel's tensors. Its activations grow by `growth`."""
    gpu = gpu_of(record)
    if gpu is None or not record.model.gpu_peak_bytes or not torch.cuda.is_initialized():
        return False
    lasting_bytes = _lasting_bytes(record)
    needed_bytes = lasting_bytes + (record.model.gpu_peak_bytes - lasting_bytes) * growth
    missing_bytes = needed_bytes - _room_bytes(gpu)
    context_bytes = 0 if kernel_reason(record, start) else CONTEXT_BYTES
    would_help = missing_bytes < torch.cuda.memory_allocated(gpu)
    return bool(missing_bytes + context_bytes > 0 and would_help) or cannot_fit_beside(record, start)


def cannot_fit_beside(record: Record, start: CellStart) -> bool:
    """Whether even the tensors that the cell started with have no room for a second copy."""
    gpu = gpu_of(record)
    if gpu is None or not torch.cuda.is_initialized():
        return False
    return min(_lasting_bytes(record), start.data_bytes) > _room_bytes(gpu)


def _lasting_bytes(record: Record) -> int:
    """The GPU memory that stays allocated between steps, such as the weights and the optimizer's state."""
    return min([span.gpu_bytes for span in record.spans if span.gpu_bytes] or [0])


def _room_bytes(gpu: int) -> float:
    """What is free on the GPU once PyTorch's cache is emptied."""
    try:
        free_bytes, _ = torch.cuda.mem_get_info(gpu)
    except RuntimeError:  # after a CUDA error the kernel can neither ask nor move its tensors
        return math.inf
    return float(free_bytes + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu))


def costs(record: Record, start: CellStart) -> Costs:
    """Estimates, on the safe side."""
    copying_s = start.data_bytes / COPY_BYTES_PER_S
    packages = {"torch", *packages_in(start.cell.namespace)}
    modules = sum(top_level_package(name) in packages for name in list(sys.modules))
    startup_s = PROCESS_S + max(0, modules - TORCH_MODULES) * MODULE_S + copying_s
    if must_park(record, start, 1.0):  # there and back
        startup_s += 2 * torch.cuda.memory_allocated(gpu_of(record)) / COPY_BYTES_PER_S
    compiling_s = COMPILE_S if has_compiled_code() else 0.0
    return Costs(max(startup_s, start.needs.startup_s), copying_s * LOADING_SHARE + compiling_s)
