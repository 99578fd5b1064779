"""Keeps data that a cell is about to replace in a temporary file, so that no memory is held for it."""

from __future__ import annotations

import pickle
import tempfile
import weakref
from typing import Any

import numpy as np
import torch

from nbgpudiag.sandbox.state.contents import IMMUTABLE

MOST_BYTES = 256 * 2**20  # for one cell: writing them delays it by a few tenths of a second
ENTRY_BYTES = 64  # a round figure for a number, a word or a path


class _DataPickler(pickle.Pickler):
    """Declines whatever could run code of the user's."""

    def reducer_override(self, value: Any) -> Any:
        if callable(value) or type(value) in (np.ndarray, pickle.PickleBuffer) or isinstance(value, IMMUTABLE):
            return NotImplemented
        raise pickle.PicklingError(type(value).__name__)


class Spooled:
    """One value in an unnamed file."""

    def __init__(self, value: Any) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._is_tensor = type(value) is torch.Tensor
        if self._is_tensor:
            torch.save(value.detach(), self._file)
        else:
            _DataPickler(self._file, pickle.HIGHEST_PROTOCOL).dump(value)
        self._file.flush()

    def load(self) -> Any:
        self._file.seek(0)
        if self._is_tensor:
            return torch.load(self._file, weights_only=True)
        return pickle.load(self._file)


class Spool:
    """One cell's spooled values, up to `MOST_BYTES` in all."""

    def __init__(self) -> None:
        self._left_bytes = MOST_BYTES

    def keep(self, value: Any) -> Spooled | None:
        """Write a value to a file. Returns None if it is no plain data on the host, or there is no room for it."""
        size_bytes = _size_bytes(value)
        if size_bytes is None or size_bytes > self._left_bytes:
            return None
        try:
            spooled = Spooled(value)
        except (OSError, RuntimeError, pickle.PicklingError):
            return None
        self._left_bytes -= size_bytes
        return spooled


def _size_bytes(value: Any) -> int | None:
    if type(value) is torch.Tensor:
        is_data = value.is_cpu and value.layout == torch.strided and not (value.requires_grad or value.is_nested)
        return value.untyped_storage().nbytes() if is_data else None
    if type(value) is np.ndarray:
        return value.nbytes
    if type(value) in (str, bytes):
        return len(value)
    if type(value) in (list, tuple, dict, set, frozenset):
        return len(value) * ENTRY_BYTES
    return None
