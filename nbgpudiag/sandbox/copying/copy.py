"""Writes everything that a cell can reach to a file in memory, and loads fresh copies from it."""

from __future__ import annotations

import builtins
import gc
import linecache
import os
import pickle
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any

import torch

from nbgpudiag.measure import machine
from nbgpudiag.record.units import size
from nbgpudiag.sandbox.copying import load_context
from nbgpudiag.sandbox.copying.buffers import BufferReader, FileLayout
from nbgpudiag.sandbox.copying.definitions import copied_modules, top_level_package
from nbgpudiag.sandbox.copying.imports import packages_in
from nbgpudiag.sandbox.copying.load_context import LoadContext
from nbgpudiag.sandbox.copying.pickler import Pickler
from nbgpudiag.sandbox.errors import NeedsKernel, NoRoom, Refused
from nbgpudiag.sandbox.program import Program
from nbgpudiag.sandbox.state import contents, library_state
from nbgpudiag.sandbox.state.cell_start import CellStart
from nbgpudiag.sandbox.state.library_state import LibraryState
from nbgpudiag.sandbox.state.reach import Reach
from nbgpudiag.sandbox.state.rewind import Rewound, rewind
from nbgpudiag.sandbox.state.settings import Settings

SPARE_BYTES = 256 * 2**20  # of host memory, left for the rerun's own batches and workers
LOADED_TIMES = 2  # Python objects take room twice: pickled, and loaded


@dataclass(frozen=True)
class Manifest:
    """What a process needs besides the file to load the copy."""

    layout: FileLayout
    settings: Settings
    cells: dict[str, tuple[str, list[str]]]  # each cell's name and lines, by its file name
    uses_shell: bool
    unshared: dict[str, str]  # the classes that got a placeholder, each with a variable


class Copy:
    """The kernel's side. `file` exists from the start, so that a process can inherit it before it is written."""

    def __init__(self, start: CellStart) -> None:
        self.file = _file_in_memory()
        self.shared: list[Any] = []
        self.read: set[str] = set()  # the variables that the cell's code reads
        self.packages: set[str] = set()
        self.gpu_offsets: dict[int, int] = {}  # by the storage's `_cdata`
        self._start = start
        self._free_bytes: int | None = None
        self._gpu_storages: list[Any] = []

    def write(self, values: dict[str, Any], to_host: bool, in_kernel: bool, check: Callable[[], None]) -> Manifest:
        """`values` are copied along with the variables. `check` is called often, and may raise."""
        start = self._start
        assert start.initial_state
        self._free_bytes = machine.describe().memory_free_bytes
        with _collector_paused(), ExitStack() as stack:
            rewound = rewind(start.initial_state, start.cell.namespace, to_host)
            try:
                pickler = self._pickle(rewound, values, in_kernel, check, stack, flat=False)
            except (RuntimeError, pickle.PicklingError):  # too deep, or a thread changed a container meanwhile
                pickler = self._pickle(rewound, values, in_kernel, check, stack, flat=True)
        layout = pickler.buffers.layout(self.file.tell())
        _check_room(layout.end, self._free_bytes)
        pickler.buffers.write(self.file, layout, check)
        self._gpu_storages = pickler.buffers.gpu_storages  # keep the addresses valid
        self.gpu_offsets = {one._cdata: offset for one, offset in zip(self._gpu_storages, layout.gpu_offsets)}
        self.packages = pickler.code.packages
        cells = {file: (name, linecache.getlines(file)) for file, name in start.cell.names().items()}
        return Manifest(layout, start.settings, cells, "get_ipython" in self.read, pickler.unshared)

    def _pickle(
        self,
        rewound: Rewound,
        values: dict[str, Any],
        in_kernel: bool,
        check: Callable[[], None],
        stack: ExitStack,
        flat: bool,
    ) -> Pickler:
        start = self._start
        namespace = start.cell.namespace
        variables = {name: value for name, value in namespace.copy().items() if name not in start.created}
        variables.update(rewound.variables)
        reach = Reach(variables)
        names = deque(reach.follow(start.code))
        self.file.seek(0)
        self.file.truncate()
        self.shared.clear()
        pickler = Pickler(
            _CheckedWriter(self.file, check, self._free_bytes),
            namespace,
            rewound,
            lambda code: names.extend(reach.follow(code)),
            shared=self.shared if in_kernel else None,
            uncopyable_classes=start.needs.uncopyable,
            flat=flat,
        )
        stack.callback(pickler.release)
        copyable = copied_modules()

        def dump(kind: str, name: str, value: Any) -> None:
            pickler.variable = name
            pickler.dump((kind, name))
            try:
                pickler.dump(value)
                while pickler.unfilled:
                    pickler.dump(("contents", name))
                    pickler.dump(pickler.unfilled.popleft())
            except (RuntimeError, pickle.PicklingError) as error:
                if not flat:
                    raise
                raise Refused(_not_copied(name, error)) from error

        def dump_all_that_is_named() -> None:
            done: set[str] = set()
            while True:
                imported = (reach.imported | pickler.code.imported) & copyable.keys()
                if "get_ipython" in reach.read:  # a script may import any of them
                    imported |= {name for name in copyable if top_level_package(name) in packages_in(namespace)}
                if not names and imported <= done:
                    return
                for module in sorted(imported - done):
                    dump("module", module, copyable[module])
                done |= imported
                while names:
                    name = names.popleft()
                    dump("variable", name, variables[name])

        dump("program", "the cell", start.cell.program)
        for name, value in values.items():
            dump("value", name, value)
        dump_all_that_is_named()
        earlier = [source for source in start.cell.sources().values() if source.strip() != start.cell.source.strip()]
        state = library_state.collect(namespace, start.cell.source, earlier, list(pickler.code.modules.values()))
        dump("libraries", "a library's setting", state)
        dump_all_that_is_named()
        pickler.dump(("end", ""))
        self.read = reach.read
        pickler.code.packages.update(map(top_level_package, reach.imported | pickler.code.imported))
        return pickler

    def close(self) -> None:
        self.file.close()
        self.shared.clear()
        self._gpu_storages = []


class _CheckedWriter:
    """Pickling plain containers runs no Python code, so only its writes give a chance to stop."""

    def __init__(self, file: IO[bytes], check: Callable[[], None], free_bytes: int | None) -> None:
        self._file = file
        self._check = check
        self._free_bytes = free_bytes

    def write(self, data: Any) -> int:
        self._check()
        needed_bytes = LOADED_TIMES * (self._file.tell() + memoryview(data).nbytes)
        if needed_bytes > SPARE_BYTES:  # or else it is judged later, together with the tensors
            _check_room(needed_bytes, self._free_bytes)
        return self._file.write(data)


def _not_copied(variable: str, error: Exception) -> str:
    return f"`{variable}` could not be copied ({type(error).__name__}: {error}). Make it inside the cell."


def _file_in_memory() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("nbgpudiag-copy"), "w+b")  # noqa: PTH123
    return tempfile.TemporaryFile()


def _check_room(needed_bytes: int, free_bytes: int | None) -> None:
    if free_bytes is not None and needed_bytes + SPARE_BYTES > free_bytes:
        raise Refused(
            f"The copy of your data needs at least {size(needed_bytes)} of host memory, and "
            f"{size(SPARE_BYTES)} to spare; only {size(free_bytes)} is free. Free some, or ask for more memory."
        )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Making a million containers would start a garbage collection again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass(frozen=True)
class Loaded:
    """One fresh copy."""

    parts: LoadContext
    program: Program
    values: dict[str, Any]
    libraries: LibraryState


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            found = super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            variable = load_context.current.get().variable
            raise NeedsKernel(f"`{variable}` needs {module}.{name}, which another process cannot import") from error
        return load_context.current.get().redirected(found)


def load(file: IO[bytes], manifest: Manifest, shared: list[Any], redirected: Callable[[Any], Any]) -> Loaded:
    """Load a copy, and make its notebook this process's `__main__`."""
    parts = LoadContext(BufferReader(file, manifest.layout), shared, redirected)
    vars(parts.main)["__builtins__"] = builtins
    sys.modules["__main__"] = parts.main
    found: dict[str, dict[str, Any]] = {"variable": vars(parts.main)}
    token = load_context.current.set(parts)
    try:
        with _collector_paused():
            for kind, name, value in _records(parts):
                if kind == "contents":
                    contents.fill(*value)
                else:
                    found.setdefault(kind, {})[name] = value
            for step in parts.last_steps:
                step()
    except Refused:
        raise
    except torch.cuda.OutOfMemoryError:
        raise NoRoom("The GPU has no room for a copy of the tensors that the cell uses. Free some memory.") from None
    except Exception as error:
        raise Refused(_not_copied(parts.variable or "a variable", error)) from error
    finally:
        load_context.current.reset(token)
    [program] = found["program"].values()
    [libraries] = found["libraries"].values()
    return Loaded(parts, program, found.get("value", {}), libraries)


def _records(parts: LoadContext) -> Iterator[tuple[str, str, Any]]:
    unpickler = _Unpickler(parts.buffers.memory)
    while True:
        kind, parts.variable = unpickler.load()
        if kind == "end":
            return
        yield kind, parts.variable, unpickler.load()
