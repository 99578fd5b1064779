"""A GPU's size, and the memory that is in use outside this process's PyTorch allocator."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from typing import NamedTuple

import torch

from nbgpudiag.measure.gpu import nvml
from nbgpudiag.record.memory import MemoryOwner, OwnerKind
from nbgpudiag.runtime import cuda

NVML_PATIENCE_S = 0.5  # it answers within milliseconds, unless the driver hangs


class CardMemory(NamedTuple):
    """A GPU's memory, with its owners outside PyTorch. Unknown figures are None, and then there are no owners."""

    total_bytes: int | None = None
    free_bytes: int | None = None
    owners: tuple[MemoryOwner, ...] = ()
    other_pids: tuple[int, ...] = ()


class _NvmlView(NamedTuple):
    total_bytes: int | None
    used_bytes: int | None
    processes: dict[int, int | None]  # bytes by process id; empty if NVML does not list them


def read_card(index: int, reserved_bytes: int | None) -> CardMemory:
    """Read one GPU, of which PyTorch has `reserved_bytes`. This never sets CUDA up."""
    if cuda.has_context(index):
        with suppress(RuntimeError):  # after a CUDA error only NVML can say
            free_bytes, total_bytes = torch.cuda.mem_get_info(index)
            if reserved_bytes is None:
                return CardMemory(total_bytes, free_bytes)
            outside_bytes = max(0, total_bytes - free_bytes - reserved_bytes)
            view = _ask_nvml(index) if outside_bytes else None
            owners, pids = _divide(outside_bytes, reserved_bytes, view.processes if view else {})
            return CardMemory(total_bytes, free_bytes, owners, pids)

    view = _ask_nvml(index)
    if view is None or view.total_bytes is None or view.used_bytes is None:
        return CardMemory()
    free_bytes = view.total_bytes - view.used_bytes
    if cuda.has_context(index):
        return CardMemory(view.total_bytes, free_bytes)
    others = MemoryOwner(OwnerKind.OTHER_PROCESSES, view.used_bytes)
    return CardMemory(view.total_bytes, free_bytes, (others,), _largest_first(view.processes))


def count_cards() -> int:
    """The GPUs that this process may use, according to NVML."""
    if not nvml.start():
        return 0
    try:
        return len(nvml.visible_devices())
    finally:
        nvml.stop()


def _divide(
    outside_bytes: int, reserved_bytes: int, processes: dict[int, int | None]
) -> tuple[tuple[MemoryOwner, ...], tuple[int, ...]]:
    """Divide the memory outside PyTorch between this process and the others, and list those."""
    own_pid = _find_own_pid(processes, reserved_bytes)
    others = {pid: used for pid, used in processes.items() if pid != own_pid}
    own_bytes = None if own_pid is None else processes[own_pid]
    if own_bytes is None:
        return (MemoryOwner(OwnerKind.OUTSIDE, outside_bytes, counted=False),), ()
    context_bytes = min(outside_bytes, max(0, own_bytes - reserved_bytes))
    owners = (
        MemoryOwner(OwnerKind.CONTEXT, context_bytes),
        MemoryOwner(OwnerKind.OTHER_PROCESSES, outside_bytes - context_bytes),
    )
    return owners, _largest_first(others)


def _find_own_pid(processes: dict[int, int | None], reserved_bytes: int) -> int | None:
    """In a container NVML gives the host's ids. This process is then the smallest that can hold PyTorch's memory."""
    if os.getpid() in processes:
        return os.getpid()
    large_enough = {pid: used for pid, used in processes.items() if used is not None and used >= reserved_bytes}
    return min(large_enough, key=large_enough.__getitem__, default=None)


def _largest_first(processes: dict[int, int | None]) -> tuple[int, ...]:
    return tuple(sorted(processes, key=lambda pid: processes[pid] or 0, reverse=True))


def _ask_nvml(index: int) -> _NvmlView | None:
    """Ask on another thread, so that a driver that hangs cannot hold the report up."""
    uuid = None
    if torch.cuda.is_initialized():
        uuid = getattr(torch.cuda.get_device_properties(index), "uuid", None)
    answers: list[_NvmlView] = []

    def ask() -> None:
        if not nvml.start():
            return
        with suppress(Exception):
            device = nvml.find_by_uuid(index, str(uuid)) if uuid else None
            device = device or next(device for device in nvml.visible_devices() if device.index == index)
            used_bytes = device.read_sensors().memory_bytes
            answers.append(_NvmlView(device.gpu.memory_bytes, used_bytes, device.read_process_memory() or {}))
        nvml.stop()

    thread = threading.Thread(target=ask, name="nbgpudiag memory", daemon=True)
    thread.start()
    thread.join(NVML_PATIENCE_S)
    return answers[0] if answers else None
