"""Reducers for tensors, their storages, and NumPy's arrays."""

from __future__ import annotations

import mmap
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbgpudiag.sandbox.copying import load_context
from nbgpudiag.sandbox.copying.buffers import BufferWriter, FileRange, as_bytes, map_privately
from nbgpudiag.sandbox.copying.reduction import Reduced, make_then_fill
from nbgpudiag.sandbox.state import contents

# Mapped memory cannot be resized, which code does only to small buffers. Those get memory of their own.
OWN_MEMORY_BYTES = 2**20
_TORCH_PROTOCOL = 2  # the pickle protocol of `torch.save`
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is a view of one storage: not sparse, nested or quantized, and no wrapper around other tensors."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = tensor.is_nested or tensor.is_meta or tensor.is_quantized or torch.nn.parameter.is_lazy(tensor)
    return tensor.layout == torch.strided and not is_wrapper and not is_special


class TensorReducer:
    """Reduces tensors and arrays to views of memory, which goes to `buffers` and not into the pickle.

    `devices` has the tensors that were on another device when the cell started, by id.
    """

    def __init__(self, buffers: BufferWriter, devices: dict[int, torch.device]) -> None:
        self._buffers = buffers
        self._devices = devices
        self._storages: dict[int, torch.UntypedStorage] = {}

    def reduce_tensor(self, tensor: torch.Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            is_leaf = tensor.is_leaf
            if not _is_dense(tensor):
                without_graph = tensor if is_leaf else tensor.detach()
                return without_graph.__reduce_ex__(_TORCH_PROTOCOL)

            earlier_device = self._devices.get(id(tensor))
            view = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
            lazy_bits = tensor.is_conj(), tensor.is_neg()  # PyTorch applies these when it reads the storage
            storage = self._canonical(tensor.untyped_storage())
            arguments = type(tensor), storage, view, lazy_bits, earlier_device, tensor.requires_grad, is_leaf

            grad = tensor.grad if is_leaf and earlier_device is None else None
            hooks = [getattr(tensor, name, None) for name in _HOOKS] if is_leaf else []
        state = contents.copy_attributes(tensor), grad, hooks
        return make_then_fill(_make_tensor, arguments, _fill_tensor, state)

    def _canonical(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """One Python object for each storage, so that it is pickled once."""
        return self._storages.setdefault(storage._cdata, storage)

    def reduce_typed_storage(self, storage: torch.TypedStorage) -> Reduced:
        return _make_typed_storage, (self._canonical(storage._untyped_storage), storage.dtype)

    def reduce_storage(self, storage: torch.UntypedStorage) -> Reduced:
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

    def reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        if array.dtype.hasobject or not array.size or not array.itemsize:
            return array.__reduce__()
        plain = np.asarray(array)
        address = _address_of(plain)
        bytes_before, size_bytes = _extent(plain)
        where = self._buffers.add_host(array, address - bytes_before, size_bytes)
        view = plain.shape, plain.dtype, bytes_before, plain.strides
        arguments = type(array), where, size_bytes, view, plain.flags.writeable

        attributes = contents.copy_attributes(array)
        attributes.pop("_mmap", None)  # a memmap's copy has a mapping of its own
        return make_then_fill(_make_array, arguments, contents.set_attributes, attributes or None)

    def reduce_memory_view(self, view: memoryview) -> Reduced:
        """It may look at a whole mapped data set, which must not be read."""
        return memoryview, (np.asarray(view),)

    def reduce_memory_map(self, memory: mmap.mmap) -> Reduced | None:
        """Returns None unless it maps a file."""
        address = _address_of(np.frombuffer(memory, np.uint8))
        where = self._buffers.file_at(address, len(memory))
        if where is None:
            return None
        return _make_memory_map, (where, len(memory), memory.tell())


def _address_of(array: np.ndarray[Any, Any]) -> int:
    """Return the address of an array's first element."""
    address, _ = array.__array_interface__["data"]
    return int(address)


def _extent(array: np.ndarray[Any, Any]) -> tuple[int, int]:
    """Return how many bytes of an array lie before its first element, and how many it spans in all."""
    bytes_before = 0
    size_bytes = array.itemsize
    for stride, length in zip(array.strides, array.shape):
        axis_bytes = abs(stride) * (length - 1)
        size_bytes += axis_bytes
        if stride < 0:
            bytes_before += axis_bytes
    return bytes_before, size_bytes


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
    view: tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]],
    lazy_bits: tuple[bool, bool],
    device: torch.device | None,
    requires_grad: bool,
    is_leaf: bool,
) -> torch.Tensor:
    dtype, offset, shape, stride = view
    is_conjugate, is_negated = lazy_bits
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)
    if is_conjugate:
        tensor = tensor.conj()
    if is_negated:
        tensor = torch._neg_view(tensor)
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
