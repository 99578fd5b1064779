"""Writes everything that a cell can reach to a file in memory, from which `load` makes fresh copies."""

from __future__ import annotations

import linecache
import os
import pickle
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, Any

from nbgpudiag.measure import machine
from nbgpudiag.record.units import size
from nbgpudiag.sandbox.copying.buffers import BufferWriter, FileLayout
from nbgpudiag.sandbox.copying.definitions import copied_modules, top_level_package
from nbgpudiag.sandbox.copying.file_format import EntryKind, Manifest, collector_paused, not_copied
from nbgpudiag.sandbox.copying.imports import packages_in
from nbgpudiag.sandbox.copying.pickler import Pickler
from nbgpudiag.sandbox.exceptions import Refused
from nbgpudiag.sandbox.state import library_state
from nbgpudiag.sandbox.state.cell_start import CellStart
from nbgpudiag.sandbox.state.library_state import LibraryState
from nbgpudiag.sandbox.state.reach import Reach
from nbgpudiag.sandbox.state.rewind import Rewound, rewind

SPARE_BYTES = 256 * 2**20  # of host memory, left for the rerun's own batches and workers
LOADED_TIMES = 2  # Python objects take room twice: pickled, and loaded


class Copy:
    """The kernel's copy of a cell's state.

    `file` exists from the start, so that a process can inherit it before it is written.
    """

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
        """Write the copy, with `values` along with the variables. `check` is called often, and may raise."""
        start = self._start
        assert start.initial_state
        self._free_bytes = machine.describe().memory_free_bytes
        with collector_paused(), ExitStack() as stack:
            rewound = rewind(start.initial_state, start.cell.namespace, to_host)

            def write_entries(flat: bool) -> _EntryWriter:
                self.file.seek(0)
                self.file.truncate()
                self.shared.clear()
                file = _CheckedWriter(self.file, check, self._free_bytes)
                writer = _EntryWriter(file, start, rewound, shared=self.shared if in_kernel else None, flat=flat)
                stack.callback(writer.pickler.release)
                writer.write_all(values)
                return writer

            try:
                writer = write_entries(flat=False)
            except (RuntimeError, pickle.PicklingError):  # too deep, or a thread changed a container meanwhile
                writer = write_entries(flat=True)

        self.read = writer.reach.read
        self.packages = writer.packages()
        layout = self._write_buffers(writer.pickler.buffers, check)
        cells = {file: (name, linecache.getlines(file)) for file, name in start.cell.names().items()}
        uses_shell = "get_ipython" in self.read
        return Manifest(layout, start.settings, cells, uses_shell, writer.pickler.unshared)

    def _write_buffers(self, buffers: BufferWriter, check: Callable[[], None]) -> FileLayout:
        layout = buffers.layout(self.file.tell())
        _check_room(layout.end, self._free_bytes)
        buffers.write(self.file, layout, check)
        self._gpu_storages = buffers.gpu_storages  # keep the addresses valid
        addresses = [storage._cdata for storage in self._gpu_storages]
        self.gpu_offsets = dict(zip(addresses, layout.gpu_offsets))
        return layout

    def close(self) -> None:
        self.file.close()
        self.shared.clear()
        self._gpu_storages = []


class _EntryWriter:
    """One attempt at pickling all that the cell can reach. `shared` and `flat` are as for `Pickler`."""

    def __init__(
        self, file: _CheckedWriter, start: CellStart, rewound: Rewound, *, shared: list[Any] | None, flat: bool
    ) -> None:
        self._start = start
        self._flat = flat
        self._copyable_modules = copied_modules()
        namespace = start.cell.namespace
        self._variables = {name: value for name, value in namespace.copy().items() if name not in start.created}
        self._variables.update(rewound.variables)

        # Each function of the notebook's that is pickled may name further variables. The callback must not refer to
        # `self`: the cycle would keep the user's tensors until the next garbage collection.
        reach = Reach(self._variables)
        pending_names = deque(reach.follow(start.code))
        self.reach = reach
        self._pending_names = pending_names
        self.pickler = Pickler(
            file,
            namespace,
            rewound,
            lambda code: pending_names.extend(reach.follow(code)),
            shared=shared,
            uncopyable_classes=start.needs.uncopyable,
            flat=flat,
        )

    def write_all(self, values: dict[str, Any]) -> None:
        self._write("program", "the cell", self._start.cell.program)
        for name, value in values.items():
            self._write("value", name, value)
        self._write_all_that_is_named()
        self._write("libraries", "a library's setting", self._library_state())
        self._write_all_that_is_named()  # by the user's patches to libraries
        self.pickler.dump(("end", ""))

    def packages(self) -> set[str]:
        """Return the packages that the copy refers to, or that its code imports."""
        definitions = self.pickler.definitions
        imported = self.reach.imported | definitions.imported
        return definitions.packages | {top_level_package(name) for name in imported}

    def _write(self, kind: EntryKind, name: str, value: Any) -> None:
        pickler = self.pickler
        pickler.variable = name
        pickler.dump((kind, name))
        try:
            pickler.dump(value)
            while pickler.unfilled:
                pickler.dump(("contents", name))
                pickler.dump(pickler.unfilled.popleft())
        except (RuntimeError, pickle.PicklingError) as error:
            if not self._flat:
                raise
            raise not_copied(name, error) from error

    def _write_all_that_is_named(self) -> None:
        """Write the modules and variables that the code so far names, until those name no others."""
        written_modules: set[str] = set()
        while True:
            new_modules = self._imported_modules() - written_modules
            if not new_modules and not self._pending_names:
                return
            for module in sorted(new_modules):
                self._write("module", module, self._copyable_modules[module])
            written_modules |= new_modules
            while self._pending_names:
                name = self._pending_names.popleft()
                self._write("variable", name, self._variables[name])

    def _imported_modules(self) -> set[str]:
        """Return the user's modules that the code so far may import."""
        named = self.reach.imported | self.pickler.definitions.imported
        imported = named & self._copyable_modules.keys()
        if "get_ipython" in self.reach.read:  # a script may import any of them
            packages = packages_in(self._start.cell.namespace)
            imported |= {name for name in self._copyable_modules if top_level_package(name) in packages}
        return imported

    def _library_state(self) -> LibraryState:
        cell = self._start.cell
        other_sources = [source for source in cell.sources().values() if source.strip() != cell.source.strip()]
        modules = list(self.pickler.definitions.modules.values())
        return library_state.collect(cell.namespace, cell.source, other_sources, modules, self.pickler.libraries)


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
