"""Reducers for the standard library's objects that pickle does not take: files, locks, weak references, pools."""

from __future__ import annotations

import _thread
import builtins
import contextvars
import csv
import functools
import gc
import getpass
import io
import itertools
import multiprocessing
import multiprocessing.sharedctypes
import multiprocessing.synchronize
import os
import shutil
import stat
import struct
import sys
import tempfile
import threading
import types
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbgpudiag.sandbox.copying import load_context
from nbgpudiag.sandbox.copying.reduction import Reduced, Reducer, make_then_fill
from nbgpudiag.sandbox.effects.children import fresh_pool, pool_setup
from nbgpudiag.sandbox.placeholder import Placeholder
from nbgpudiag.sandbox.state import counters

# ipykernel puts these methods of its own in the place of the standard prompts.
_KERNEL_PROMPTS = {"raw_input": (builtins, "input"), "getpass": (getpass, "getpass")}
_COMPRESSED = {"GzipFile", "BZ2File", "LZMAFile"}
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)


def is_file(cls: type) -> bool:
    return issubclass(cls, _FILES) or cls.__name__ in _COMPRESSED


def reduce_file(file: Any) -> Reduced | None:
    """A reader is opened again where it stands, and what is written is thrown away. None for a pipe or a socket."""
    text = None  # the arguments of `open` for a text file
    if isinstance(file, io.TextIOBase):
        text = {"encoding": file.encoding, "errors": file.errors}
    binary = getattr(file, "buffer", file)
    raw = getattr(binary, "raw", binary)
    name = getattr(file, "name", None)
    has_path = isinstance(name, str | os.PathLike) and type(raw) is io.FileIO
    path = name if has_path else None

    if file.closed:
        if path and raw.mode == "rb":
            return _reopen, (path, text, 0)
        return _scratch_file, (name, text, None)
    try:
        return _reduce_open_file(file, name, path, text)
    except (OSError, ValueError):
        return None


def _reduce_open_file(file: Any, name: Any, path: Any, text: dict[str, Any] | None) -> Reduced | None:
    descriptor = file.fileno()
    is_regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
    if path:
        with suppress(OSError):  # the working folder may have changed since the file was opened
            path = str(Path(f"/proc/self/fd/{descriptor}").readlink())

    if file.writable():
        content = None
        if path and file.readable():
            position = os.lseek(descriptor, 0, os.SEEK_CUR)
            content = (path, position) if is_regular else None
        return _scratch_file, (name, text, content)
    if path:
        return _reopen, (path, text, file.tell())
    return None


def _reopen(path: str, text: dict[str, Any] | None, position: int) -> Any:
    file = open(path, "r" if text else "rb", **(text or {}))  # noqa: PTH123, SIM115
    file.seek(position)
    load_context.current.get().files.append(file)
    return file


def _scratch_file(name: Any, text: dict[str, Any] | None, content: tuple[str, int] | None) -> Any:
    """`content` is the file to start from, and the position in it."""
    file: Any = tempfile.TemporaryFile("w+" if text else "w+b", **(text or {}))  # noqa: SIM115
    binary = getattr(file, "buffer", file)
    if content:
        path, position = content
        with Path(path).open("rb") as original:
            shutil.copyfileobj(original, binary)
        file.seek(position)
    binary.raw.name = name
    load_context.current.get().files.append(file)
    return file


def _csv_writer(writer: Any) -> Reduced:
    write = next(found for found in gc.get_referents(writer) if hasattr(found, "__self__"))
    fields = ("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting")
    return _make_csv_writer, (write.__self__, {name: getattr(writer.dialect, name) for name in fields})


def _make_csv_writer(file: Any, dialect: dict[str, Any]) -> Any:
    return csv.writer(file, **dialect)


def _standard_stream(name: str) -> Any:
    return getattr(sys, name)


def reduce_stream(stream: Any) -> Reduced | None:
    """For standard output and error, and for the wrappers that ipykernel, IPython and tqdm put round them."""
    for name in ("stdout", "stderr", "stdin"):
        if stream is getattr(sys, name) or stream is getattr(sys, f"__{name}__"):
            return _standard_stream, (name,)
    if type(stream).__name__ in ("OutStream", "DisableOnWriteError"):
        return _standard_stream, ("stderr",)
    return None


def _weak_reference(reference: Any) -> Reduced:
    kind = weakref.WeakMethod if type(reference) is weakref.WeakMethod else weakref.ref
    return _make_weak, (kind, reference())


def _weak_proxy(proxy: Any) -> Reduced:
    try:
        target = proxy.__repr__.__self__
    except ReferenceError:
        target = None
    return _make_weak, (weakref.proxy, target)


def _make_weak(make: Callable[[Any], Any], target: Any) -> Any:
    if target is None:
        return weakref.ref(set())  # dead at once
    load_context.current.get().referents.append(target)
    return make(target)


def _weak_container(container: Any) -> Reduced:
    items = list(container) if isinstance(container, weakref.WeakSet) else list(container.items())
    return make_then_fill(type(container), (), _fill_weak_container, (items,))


def _fill_weak_container(container: Any, state: tuple[list[Any]]) -> None:
    [items] = state
    context = load_context.current.get()
    context.referents.append(items)
    context.last_steps.append(lambda: container.update(items))  # hashing a key may need the key to be complete


def _cached_function(cached: Any) -> Reduced:
    return _make_cached, (cached.__wrapped__, cached.cache_parameters())


def _make_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _method(method: types.MethodType) -> Reduced:
    """Bound again to the same function, since looking its name up would need the object to be complete."""
    is_kernels = type(method.__self__).__module__.startswith("ipykernel")
    if is_kernels and method.__name__ in _KERNEL_PROMPTS:
        return getattr, _KERNEL_PROMPTS[method.__name__]
    return _bind, (method.__func__, method.__self__)


def _bind(function: Any, owner: Any) -> Any:
    return owner if isinstance(owner, Placeholder) else types.MethodType(function, owner)


def _builtin(function: Any) -> Any:
    reduced = function.__reduce__()
    if not isinstance(reduced, tuple):
        return NotImplemented
    make, arguments, *_ = reduced
    if make is getattr:
        return _native_method, arguments
    return NotImplemented


def _native_method(owner: Any, name: str) -> Any:
    return owner if isinstance(owner, Placeholder) else load_context.current.get().redirected(getattr(owner, name))


def _make_lock() -> Any:
    return threading.Lock()


def _thread_local(local: threading.local) -> Reduced:
    return make_then_fill(_make_thread_local, (type(local),), _fill_thread_local, dict(vars(local)))


def _make_thread_local(cls: type[threading.local]) -> threading.local:
    return threading.local.__new__(cls)


def _fill_thread_local(local: threading.local, attributes: dict[str, Any]) -> None:
    vars(local).update(attributes)


def _context_variable(variable: contextvars.ContextVar[Any]) -> Reduced:
    with suppress(LookupError):
        return _make_context_variable, (variable.name, {"default": variable.get()})
    return _make_context_variable, (variable.name, {})


def _make_context_variable(name: str, default: dict[str, Any]) -> contextvars.ContextVar[Any]:
    return contextvars.ContextVar(name, **default)


def _shared_value(value: Any) -> Reduced:
    data = value.get_obj()
    is_array = hasattr(data, "_length_")
    if is_array:
        return _make_shared_value, (data._type_, len(data), bytes(data))
    return _make_shared_value, (type(data), None, bytes(data))


def _make_shared_value(element: Any, length: int | None, content: bytes) -> Any:
    value: Any = multiprocessing.Value(element) if length is None else multiprocessing.Array(element, length)
    memoryview(value.get_obj()).cast("B")[:] = content
    return value


def _process_lock(lock: Any) -> Reduced:
    return _make_process_lock, (type(lock).__name__,)


def _make_process_lock(kind: str) -> Any:
    return getattr(multiprocessing, kind)()


_REDUCERS: tuple[tuple[Any, Reducer], ...] = (
    (types.MethodType, _method),
    ((types.BuiltinFunctionType, types.MethodWrapperType), _builtin),
    (_thread.LockType, lambda _: (_make_lock, ())),
    (type(threading.RLock()), lambda _: (threading.RLock, ())),
    (threading.Condition, lambda _: (threading.Condition, ())),
    (threading.local, _thread_local),
    (contextvars.ContextVar, _context_variable),
    (weakref.ref, _weak_reference),
    (weakref.ProxyTypes, _weak_proxy),
    ((weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary), _weak_container),
    (type(functools.lru_cache(len)), _cached_function),
    (struct.Struct, lambda packer: (struct.Struct, (packer.format,))),
    (itertools.count, lambda count: (itertools.count, counters.arguments_of(count))),
    (type(csv.writer(io.StringIO())), _csv_writer),
    (ThreadPoolExecutor, lambda pool: (fresh_pool, (pool_setup(pool),))),
    (multiprocessing.sharedctypes.SynchronizedBase, _shared_value),
    ((multiprocessing.synchronize.Lock, multiprocessing.synchronize.RLock), _process_lock),
)


def reducer_for(cls: type) -> Reducer | None:
    """Return the reducer for a class of the standard library that needs one."""
    if is_file(cls):
        return reduce_file
    return next((reducer for kinds, reducer in _REDUCERS if issubclass(cls, kinds)), None)
