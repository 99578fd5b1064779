"""Parking: moving the kernel's tensors to the host while a rerun needs their place on the GPU.

This is the only write to the kernel's state. The tensors keep their identities, views and versions; only the memory
behind them is taken away and given back.
"""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from nbgpudiag.measure import autograd_graph, machine
from nbgpudiag.measure.memory import storages
from nbgpudiag.record.units import size
from nbgpudiag.runtime import allocator, user_code
from nbgpudiag.sandbox.copying.buffers import as_bytes, read_to_gpu
from nbgpudiag.sandbox.copying.copy import SPARE_BYTES, Copy
from nbgpudiag.sandbox.exceptions import MovedToHost, Refused

SMALLEST_BYTES = 2**16  # smaller storages are many, and free next to nothing
# They keep addresses on the GPU, which change when a tensor comes back.
_POINTER_KEEPERS = ("deepspeed", "apex", "bitsandbytes", "cupy", "jax", "numba.cuda", "tensorrt", "warp")


@dataclass
class _Parked:
    storage: torch.UntypedStorage
    size_bytes: int
    tensors: list[torch.Tensor]
    offset: int | None  # in the copy's file, if it is there
    values: torch.Tensor | None = None  # or else on the host


def obstacle() -> str | None:
    """Why the kernel's tensors must stay where they are, as far as that is known without a search."""
    for package in _POINTER_KEEPERS:
        if package in sys.modules:
            return _no_room(f"{package} may keep their addresses")
    for thread in threading.enumerate():
        frame = sys._current_frames().get(thread.ident or 0)
        if thread is not threading.current_thread() and user_code.user_frame(frame):
            return _no_room(f"your thread {thread.name!r} may use them")
    return None


def _no_room(cause: str) -> str:
    return (
        f"The GPU has no room for the rerun's copy beside your tensors, and these cannot wait on the host: {cause}. "
        "Try the change with a smaller model, or make it by hand."
    )


class Parking:
    """Moves the kernel's tensors off one GPU, and back. Those that are in `copy` take no further host memory."""

    def __init__(self, copy: Copy, gpu: int) -> None:
        self._copy = copy
        self._device = torch.device("cuda", gpu)
        self._parked: list[_Parked] = []

    @property
    def size_bytes(self) -> int:
        return sum(one.size_bytes for one in self._parked)

    def park(self, check: Callable[[], None]) -> None:
        """Raises Refused, with nothing changed, if that is not safe."""
        objects = gc.get_objects()
        if reason := obstacle() or _obstacle_among(objects):
            raise Refused(reason)
        found = self._storages(objects)
        self._check_room(sum(one.size_bytes for one in found if one.offset is None))
        torch.cuda.synchronize(self._device)
        for one in found:
            if one.offset is None:
                one.values = as_bytes(one.storage).cpu()
            self._parked.append(one)
            one.storage.resize_(0)
            check()
        allocator.free_workspaces()
        torch.cuda.empty_cache()

    def _storages(self, objects: list[Any]) -> list[_Parked]:
        tensors = [value for value in objects if issubclass(type(value), torch.Tensor)]
        found: dict[int, _Parked] = {}
        with torch._C.DisableTorchFunction():
            tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
            tensors += _saved_for_backward(tensors)
            for tensor in tensors:
                if tensor.device != self._device or tensor.layout != torch.strided or tensor.is_nested:
                    continue
                with suppress(RuntimeError, NotImplementedError):  # a wrapper has no storage of its own
                    storage = tensor.untyped_storage()
                    if storage.data_ptr() and storage.nbytes() >= SMALLEST_BYTES and storage.resizable():
                        offset = self._copy.gpu_offsets.get(storage._cdata)
                        found.setdefault(storage._cdata, _Parked(storage, storage.nbytes(), [], offset))
                        found[storage._cdata].tensors.append(tensor)
        return list(found.values())

    @staticmethod
    def _check_room(needed_bytes: int) -> None:
        free_bytes = machine.describe().memory_free_bytes
        if free_bytes is not None and needed_bytes + SPARE_BYTES > free_bytes:
            raise Refused(
                f"The GPU has no room for the rerun's copy beside your tensors. They would need {size(needed_bytes)} "
                f"of host memory meanwhile, and only {size(free_bytes)} is free. Free some, or ask for more memory."
            )

    def bring_back(self) -> None:
        """Call it once the rerun's memory is free. Raises MovedToHost, after the rest is back, if some do not fit."""
        self._parked.sort(key=lambda one: one.size_bytes)  # the largest go first, and so always find a place
        stranded: list[_Parked] = []
        while self._parked:
            one = self._parked.pop()
            try:
                self._refill(one, one.storage.resize_(one.size_bytes))
            except RuntimeError:  # out of memory, or the GPU is lost
                stranded.append(one)
        if stranded:
            self._move_to_host(stranded)
            raise MovedToHost(
                f"The GPU could not take {size(sum(one.size_bytes for one in stranded))} of your tensors back: "
                "another process has taken the memory, or the GPU failed. They have their values, and are now on the "
                "CPU. Save your model, and move it and its optimizer's state back once there is room."
            )

    def _refill(self, one: _Parked, storage: torch.UntypedStorage) -> None:
        if one.offset is not None:
            read_to_gpu(self._copy.file, one.offset, storage)
        elif one.values is not None:
            as_bytes(storage).copy_(one.values)

    def _move_to_host(self, stranded: list[_Parked]) -> None:
        with torch._C.DisableTorchFunction():
            for one in stranded:
                on_host = torch.empty(one.size_bytes, dtype=torch.uint8, device="cpu").untyped_storage()
                self._refill(one, on_host)
                for tensor in one.tensors:
                    view = tensor.storage_offset(), tensor.shape, tensor.stride()
                    tensor.data = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(on_host, *view)


def _saved_for_backward(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return what the graphs behind these tensors hold. After a failed step, that can be most of the GPU."""
    nodes = autograd_graph.find_sources(map(storages.node_of, tensors))
    return [value for node in nodes for value in storages.saved_by(node) if issubclass(type(value), torch.Tensor)]


def _obstacle_among(objects: list[Any]) -> str | None:
    if any(type(value) is torch.cuda.CUDAGraph for value in objects):
        return _no_room("a CUDA graph keeps their addresses")
    shared = getattr(sys.modules.get("torch.multiprocessing.reductions"), "shared_cache", {})
    if any(isinstance(key, bytes | tuple) and not _is_host_key(key) for key in list(shared)):
        return _no_room("other processes share them")
    return None


def _is_host_key(key: Any) -> bool:
    """PyTorch's key for shared host memory is a file's inode or name, and for GPU memory an IPC handle."""
    return isinstance(key[0], int) if isinstance(key, tuple) else key.startswith(b"/")
