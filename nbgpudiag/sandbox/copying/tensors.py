"""Reducers for tensors, their storages, and NumPy's arrays."""

from __future__ import annotations

import mmap
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbgpudiag.sandbox.copying import load_context
from nbgpudiag.sandbox.copying.buffers import BufferWriter, FileRange, as_bytes, map_privately
from nbgpudiag.sandbox.state import contents

Reduced = tuple[Any, ...]
# Mapped memory cannot be resized, which code does only to small buffers. Those get memory of their own.
OWN_MEMORY_BYTES = 2**20
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is a view of one storage: not sparse, nested or quantized, and no wrapper around other tensors."""
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    special = tensor.is_nested or tensor.is_meta or tensor.is_quantized or torch.nn.parameter.is_lazy(tensor)
    return tensor.layout == torch.strided and not (wraps or special)


class TensorReducer:
    def __init__(self, buffers: BufferWriter, devices: dict[int, torch.device]) -> None:
        """`devices` has the tensors that were elsewhere when the cell started, by id."""
        self._buffers = buffers
        self._devices = devices
        self._storages: dict[int, torch.UntypedStorage] = {}

    def tensor(self, tensor: torch.Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            if not _is_dense(tensor):
                return (tensor if tensor.is_leaf else tensor.detach()).__reduce_ex__(2)
            device = self._devices.get(id(tensor))
            view = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.is_conj()
            storage = self._canonical(tensor.untyped_storage())
            arguments = type(tensor), storage, view, device, tensor.requires_grad, tensor.is_leaf
            grad = tensor.grad if tensor.is_leaf and device is None else None
            hooks = [getattr(tensor, name, None) if tensor.is_leaf else None for name in _HOOKS]
        return _make_tensor, arguments, (contents.attributes_of(tensor), grad, hooks), None, None, _fill_tensor

    def _canonical(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """One Python object for each storage, so that it is pickled once."""
        return self._storages.setdefault(storage._cdata, storage)

    def typed_storage(self, storage: torch.TypedStorage) -> Reduced:
        return _make_typed_storage, (self._canonical(storage._untyped_storage), storage.dtype)

    def storage(self, storage: torch.UntypedStorage) -> Reduced:
        size_bytes = storage.nbytes()
        if not size_bytes:
            return _make_empty_storage, (storage.device,)
        if storage.device.type != "cpu":
            return _make_gpu_storage, (self._buffers.add_gpu(storage), size_bytes, storage.device)
        where = self._buffers.add_host(storage, storage.data_ptr(), size_bytes)
        in_memory = not isinstance(where, FileRange)
        is_pinned = in_memory and torch.cuda.is_initialized() and as_bytes(storage).is_pinned()
        is_shared = in_memory and storage.is_shared() and size_bytes <= OWN_MEMORY_BYTES  # workers may write to it
        return _make_host_storage, (where, size_bytes, is_pinned, is_shared)

    def array(self, array: np.ndarray[Any, Any]) -> Any:
        if array.dtype.hasobject or not array.size or not array.itemsize:
            return array.__reduce__()
        plain = np.asarray(array)
        address = plain.__array_interface__["data"][0]
        reaches = [stride * (length - 1) for stride, length in zip(plain.strides, plain.shape)]
        start = address + sum(reach for reach in reaches if reach < 0)
        size_bytes = sum(map(abs, reaches)) + plain.itemsize
        where = self._buffers.add_host(array, start, size_bytes)
        view = plain.shape, plain.dtype, address - start, plain.strides
        attributes = {name: one for name, one in contents.attributes_of(array).items() if name != "_mmap"}
        arguments = type(array), where, size_bytes, view, plain.flags.writeable
        return _make_array, arguments, attributes or None, None, None, contents.set_attributes

    def memory_view(self, view: memoryview) -> Reduced:
        """It may look at a whole mapped data set, which must not be read."""
        return memoryview, (np.asarray(view),)

    def memory_map(self, memory: mmap.mmap) -> Reduced | None:
        """None unless it maps a file."""
        address = np.frombuffer(memory, np.uint8).__array_interface__["data"][0]
        where = self._buffers.file_at(address, len(memory))
        return (_make_memory_map, (where, len(memory), memory.tell())) if where else None


def _make_memory_map(where: FileRange, size_bytes: int, position: int) -> mmap.mmap:
    with Path(where.path).open("rb") as file:
        memory = map_privately(file.fileno(), size_bytes, where.offset)
    memory.seek(position)
    return memory


def _make_empty_storage(device: torch.device) -> torch.UntypedStorage:
    return torch.empty(0, device=device).untyped_storage()


def _make_gpu_storage(number: int, size_bytes: int, device: torch.device) -> torch.UntypedStorage:
    return load_context.current.get().buffers.gpu(number, size_bytes, device)


def _make_host_storage(where: int | FileRange, size_bytes: int, pinned: bool, shared: bool) -> torch.UntypedStorage:
    memory, must_stay = load_context.current.get().buffers.host(where, size_bytes)
    data = torch.frombuffer(memory, dtype=torch.uint8)
    if pinned:
        data = data.pin_memory()
    elif shared:
        data = data.clone().share_memory_()
    elif size_bytes <= OWN_MEMORY_BYTES and not must_stay:
        data = data.clone()
    return data.untyped_storage()


def _make_typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _make_tensor(
    cls: type[torch.Tensor],
    storage: torch.UntypedStorage,
    view: tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...], bool],
    device: torch.device | None,
    requires_grad: bool,
    is_leaf: bool,
) -> torch.Tensor:
    dtype, offset, shape, stride, is_conjugate = view
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)
    if is_conjugate:
        tensor = tensor.conj()
    if device is not None:
        tensor = tensor.to(device)
    if cls is torch.Tensor:
        tensor.requires_grad_(requires_grad)
    else:
        tensor = torch.Tensor._make_subclass(cls, tensor, requires_grad)
    if not is_leaf:  # its graph is not copied; like the original, it may be changed in place
        with torch.enable_grad():
            tensor = tensor.clone()
    load_context.current.get().tensors.append(tensor)
    return tensor


def _fill_tensor(tensor: torch.Tensor, state: tuple[dict[str, Any], torch.Tensor | None, list[Any]]) -> None:
    attributes, grad, hooks = state
    contents.set_attributes(tensor, attributes)
    with torch._C.DisableTorchFunction():
        if grad is not None and grad.device == tensor.device and grad.dtype == tensor.dtype:
            tensor.grad = grad
        for name, table in zip(_HOOKS, hooks):
            if table is not None:
                setattr(tensor, name, table)


def _make_array(
    cls: type[np.ndarray[Any, Any]], where: int | FileRange, size_bytes: int, view: tuple[Any, ...], writeable: bool
) -> np.ndarray[Any, Any]:
    shape, dtype, offset, strides = view
    memory, must_stay = load_context.current.get().buffers.host(where, size_bytes)
    array: np.ndarray[Any, Any] = np.ndarray(shape, dtype, memory, offset, strides)
    if size_bytes <= OWN_MEMORY_BYTES and not must_stay and array.nbytes <= size_bytes:
        array = array.copy(order="K")
    if cls is not np.ndarray:
        array = array.view(cls)
    array.flags.writeable = writeable
    return array
