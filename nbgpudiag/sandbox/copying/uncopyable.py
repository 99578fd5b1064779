"""Decides what happens to an object that has no copy: a rerun in the kernel shares it, or none may use it."""

from __future__ import annotations

import gc
import sys
import types
from collections import deque
from typing import Any

import torch

from nbgpudiag.measure.data.loader_internals import BASE_ITERATOR
from nbgpudiag.sandbox.placeholder import class_name
from nbgpudiag.sandbox.state import contents

MOST_REFERENTS = 20_000  # looked at in an object, for weights that sharing it would expose
# Objects through which a rerun would write where it cannot be followed, by the start of their class's full name.
_WRITERS = {
    "a SQLite connection": ("sqlite3.", "sqlalchemy.engine."),
    "an open database": ("dbm.", "_dbm.", "_gdbm.", "duckdb", "_duckdb", "psycopg"),
    "an open Arrow or Parquet writer": (
        "pyarrow._parquet.ParquetWriter",
        "pyarrow._csv.CSVWriter",
        "pyarrow.ipc.RecordBatchFileWriter",
        "pyarrow.ipc.RecordBatchStreamWriter",
        "pyarrow.lib.OSFile",
    ),
    "a video writer": ("cv2.VideoWriter",),
    "an open connection": ("socket.socket", "ssl.SSL", "zmq."),
}
_WRITABLE_HDF5 = "an HDF5 file that is open for writing"
# Objects that pass work to another thread or process.
_CHANNELS = (
    *("queue.", "_queue.", "subprocess.Popen", "concurrent.futures.process."),
    *(f"multiprocessing.{name}." for name in ("queues", "connection", "pool", "managers", "process")),
)
_KERNEL = ("ipykernel.", "IPython.core.interactiveshell.", "jupyter_client.", "nbgpudiag.run.")


def is_never_copied(cls: type) -> bool:
    """Whether a copy would be of no use, although one could be made."""
    return _is_iterator(cls) or _has_base(cls, (*_CHANNELS, *_KERNEL, "threading.Thread", "socket.socket", "asyncio."))


def _has_base(cls: type, prefixes: tuple[str, ...]) -> bool:
    return any(class_name(base).startswith(prefixes) for base in cls.__mro__)


def _is_iterator(cls: type) -> bool:
    """Whether it has a position that cannot be wound back."""
    if issubclass(cls, BASE_ITERATOR):
        return True
    if hasattr(cls, "readline"):  # a file, which can be opened again
        return False
    base = contents.native_base(cls)
    return any(name in vars(base) for name in ("__next__", "__anext__", "__await__"))


def refusal(variable: str, value: Any) -> str | None:
    """Why no rerun may use this object, or None if it can be shared."""
    cls = type(value)
    if _is_iterator(cls) or hasattr(cls, "readinto") or hasattr(cls, "reconfigure"):
        return (
            f"`{variable}` holds an iterator or a stream that was made before the cell. It cannot be rewound, and a "
            "rerun would use up its items. Make it inside the cell."
        )
    if _has_base(cls, _CHANNELS):
        return (
            f"The cell passes work to another thread or process through `{variable}` ({cls.__name__}), which was "
            "made before the cell and cannot be contained. Make it inside the cell."
        )
    if _has_base(cls, _KERNEL):
        return f"The cell uses the kernel or an earlier run through `{variable}`. Move that line to another cell."
    if what := _writer(value):
        return (
            f"`{variable}` holds {what}, and a rerun could change what is behind it. "
            "Open it read-only or inside the cell, or keep it out of the profiled cell."
        )
    if _holds_weights(value):
        return (
            f"`{variable}` holds an object that cannot be copied ({cls.__name__}), and a rerun could train your own "
            "weights through it. Make it inside the cell."
        )
    return None


def _writer(value: Any) -> str | None:
    """Say what this object is, such as "a video writer", if it writes where a rerun cannot follow."""
    name = class_name(type(value))
    if name.startswith("h5py._hl."):
        is_writable = bool(value) and value.file.mode != "r"  # a closed one is false
        return _WRITABLE_HDF5 if is_writable else None
    if name.startswith("tables.hdf5extension") or name == "tables.file.File":
        is_writable = getattr(value, "mode", "w") != "r"
        return _WRITABLE_HDF5 if is_writable else None
    if name == "mmap.mmap":
        is_writable = not value.closed and not memoryview(value).readonly
        return "a memory map that is open for writing" if is_writable else None
    is_lmdb = name.endswith(".Environment") and hasattr(type(value), "reader_check")
    if is_lmdb:
        is_writable = not value.flags()["readonly"]
        return "an LMDB database that is open for writing" if is_writable else None
    if name == "torch.cuda.graphs.CUDAGraph":
        return "a CUDA graph, which works on your own tensors"
    return next((what for what, prefixes in _WRITERS.items() if name.startswith(prefixes)), None)


def _holds_weights(value: Any) -> bool:
    """Whether a parameter can be reached from this object.

    It follows references, and the globals that functions name, but does not enter modules or classes.
    """
    queue = deque([value])
    seen = {id(value), id(sys.modules)}
    while queue and len(seen) < MOST_REFERENTS:
        current = queue.popleft()
        cls = type(current)
        if issubclass(cls, torch.nn.Parameter):
            return True
        if cls is types.FunctionType:
            named = [current.__globals__.get(name) for name in current.__code__.co_names]
            referents = [*named, *contents.closure_of(current).values()]
        elif issubclass(cls, type | types.ModuleType | types.FrameType) or _has_base(cls, _KERNEL):
            continue
        else:
            referents = gc.get_referents(current)
        queue.extend(referent for referent in referents if id(referent) not in seen)
        seen.update(map(id, referents))
    return False
