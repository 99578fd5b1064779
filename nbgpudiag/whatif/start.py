"""Where a cell started, kept so that a rerun can start there too."""

from __future__ import annotations

import ast
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol

from nbgpudiag.measure.patches import Patches
from nbgpudiag.whatif import obstacles, process
from nbgpudiag.whatif.objects import Shapes
from nbgpudiag.whatif.outline import Outline


class Cell(Protocol):
    """A cell that can be run again."""

    @property
    def source(self) -> str:
        """Transformed Python source, padded so that line numbers match the editor."""

    @property
    def namespace(self) -> dict[str, Any]:
        """The user's globals."""

    def run(self, pinned: dict[str, Any] | None = None) -> object:
        """Run to the end, synchronously. `pinned` variables are set again after each top-level statement."""

    def quiet(self) -> AbstractContextManager[None]:
        """Hide what the calling thread and its forked children print or display."""

    def sources(self) -> dict[str, str]:
        """Every cell run so far, by its name: "Cell 7"."""


class Start:
    """Entered around the profiled run, before the recorder. Whatever goes wrong here costs only the what-ifs."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.outline: Outline | None = None
        self.fault = "the cell has not run"  # why there is no outline
        self.obstacles: dict[str, obstacles.Found] = {}  # by data set's class: what would stop a change
        self.created: set[str] = set()  # variables that the run made
        self._left: dict[str, Callable[[Any], bool]] = {}  # tells the values that the run left
        self._patches = Patches()

    def __enter__(self) -> Start:
        self.time = time.time()
        self._bound = set(self.cell.namespace)
        try:
            self.code = compile(self.cell.source, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
            self.seeds = process.Seeds()
            self.outline = Outline(self.cell.namespace, self.code)
            obstacles.watch(self._patches, self.obstacles)
        except Exception as error:
            self.outline, self.fault = None, f"{type(error).__name__}: {error}"
        return self

    def __exit__(self, *_: object) -> None:
        self._patches.undo()
        namespace, shapes = self.cell.namespace, Shapes()
        self.created = namespace.keys() - self._bound
        with suppress(Exception):
            if self.outline:
                read_only = self.outline.read_only & namespace.keys()
                self._left = {name: _recognizer(namespace[name], shapes) for name in sorted(read_only)}

    def plain_names(self) -> list[str]:
        """The numbers and strings that the cell reads."""
        return [name for name in self._left if self.outline and self.outline.is_plain(name, values_only=True)]

    def moved(self) -> tuple[list[str], list[str]]:
        """What the cell reads and the user has since deleted or rebound: objects first, and then plain values."""
        namespace = self.cell.namespace
        names = [name for name, same in self._left.items() if name not in namespace or not same(namespace[name])]
        plain = [name for name in names if name in namespace and self.outline and self.outline.is_plain(name)]
        return [name for name in names if name not in plain], plain


def _recognizer(value: Any, shapes: Shapes) -> Callable[[Any], bool]:
    """Tells `value` from others without keeping it alive."""
    kind, address = shapes[type(value)].kind, id(value)
    if kind == "atom":
        return lambda other: type(other) is type(value) and bool(other is value or other == value)
    if kind != "tensor":  # a weak reference would stop `torch.utils.swap_tensors`
        with suppress(TypeError):
            reference = weakref.ref(value)
            return lambda other: reference() is other
    return lambda other: id(other) == address
