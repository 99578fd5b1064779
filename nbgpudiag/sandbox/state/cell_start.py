"""Where a cell started, kept so that a rerun can start there too."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from nbgpudiag.errors import describe_error
from nbgpudiag.runtime import source_copy
from nbgpudiag.sandbox.program import Program
from nbgpudiag.sandbox.state.initial_state import SHORT_TEXT, InitialState, SavedObject
from nbgpudiag.sandbox.state.settings import Settings


class RerunnableCell(Protocol):
    """A cell that can be run again."""

    @property
    def source(self) -> str:
        """Transformed Python source, padded so that line numbers match the editor."""

    @property
    def program(self) -> Program:
        """Its compiled statements."""

    @property
    def namespace(self) -> dict[str, Any]:
        """The user's globals."""

    def quiet(self) -> AbstractContextManager[None]:
        """Hide what the calling thread and its forked children print or display."""

    def names(self) -> dict[str, str]:
        """A name such as "Cell 7" for the file of each cell run so far."""

    def sources(self) -> dict[str, str]:
        """Every cell run so far, by that name."""


@dataclass
class Needs:
    """What earlier reruns of a cell turned out to need, so that later ones start with it."""

    kernel: str | None = None  # why it cannot have a process of its own
    uncopyable: set[str] = field(default_factory=set)  # the classes whose copies do not load
    ports: set[int] = field(default_factory=set)  # the TCP ports that it reads from
    cuda_first: bool = False  # CUDA does not start under confinement here
    startup_s: float = 0.0  # the longest that it took to reach the first rerun


class CellStart:
    """A cell's starting state, which entering saves. Enter it around the profiled run, before the recorder.

    An error in here is kept in `fault`, and costs only the reruns.
    """

    def __init__(self, cell: RerunnableCell) -> None:
        self.cell = cell
        self.initial_state: InitialState | None = None
        self.fault = "the cell has not run"  # why there is no initial state
        self.created: set[str] = set()  # the variables that the run made
        self.needs = Needs()
        self._recognizers: dict[str, Callable[[Any], bool]] = {}  # by name, for the values that the run left

    def __enter__(self) -> CellStart:
        self.time = time.time()
        self._names_before = set(self.cell.namespace)
        try:
            self.code = source_copy.compile_module(self.cell.source)
            self.settings = Settings.current()
            self.initial_state = InitialState.of(self.cell.namespace, self.code)
        except Exception as error:
            self.fault = describe_error(error)
        return self

    def __exit__(self, *_: object) -> None:
        namespace = self.cell.namespace
        self.created = namespace.keys() - self._names_before
        if self.initial_state:
            with suppress(Exception):
                names = sorted(self.initial_state.read_only & namespace.keys())
                self._recognizers = {name: _recognizer(namespace[name]) for name in names}

    @property
    def data_bytes(self) -> int:
        """The size of the tensors and arrays that the cell started with, or 0 if there is no initial state."""
        return self.initial_state.data_bytes if self.initial_state else 0

    def plain_names(self) -> list[str]:
        """The numbers and strings that the cell reads."""
        return [name for name in self._recognizers if isinstance(self._saved_value(name), int | float | str)]

    def rebound_values(self) -> list[str]:
        """The variables that have been rebound since the run, and whose old value is kept in full."""
        rebound = [name for name in self._rebound_or_deleted() if name in self.cell.namespace]
        return [name for name in rebound if type(self._saved_value(name)) is not SavedObject]

    def obstacle(self) -> str | None:
        """Why the cell cannot be rerun, as far as that is known without trying."""
        if self.initial_state is None:
            return f"The cell's starting state could not be kept ({self.fault}). Please report this as a bug."
        kept = self.rebound_values()
        lost = [name for name in self._rebound_or_deleted() if name not in kept]
        if not lost:
            return None
        happened = "rebound" if lost[0] in self.cell.namespace else "deleted"
        return (
            f"The cell needs {', '.join(f'`{name}`' for name in lost)}, and `{lost[0]}` has been {happened} since "
            "the run. Run the %%gpudiag cell again."
        )

    def _saved_value(self, name: str) -> Any:
        assert self.initial_state
        return self.initial_state.variables[name]

    def _rebound_or_deleted(self) -> list[str]:
        namespace = self.cell.namespace
        names = []
        for name, is_same in self._recognizers.items():
            if name not in namespace or not is_same(namespace[name]):
                names.append(name)
        return names


def _recognizer(value: Any) -> Callable[[Any], bool]:
    """Return a function that tells `value` from other objects, without keeping it alive."""
    cls = type(value)
    if cls in (int, float, bool, complex):
        return lambda other: type(other) is cls and (other is value or other == value)
    if cls in (str, bytes) and len(value) <= SHORT_TEXT:
        digest = hash(value)
        return lambda other: type(other) is cls and hash(other) == digest
    if not issubclass(cls, torch.Tensor | np.ndarray):  # see `initial_state` on weak references to these
        with suppress(TypeError):
            reference = weakref.ref(value)
            return lambda other: reference() is other
    address = id(value)
    return lambda other: id(other) == address
