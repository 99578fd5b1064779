"""Chooses for each object how it is copied."""

from __future__ import annotations

import contextvars
import enum
import marshal
import mmap
import pickle
import sys
import types
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np
import torch

from nbgpudiag.runtime.user_code import is_users_module
from nbgpudiag.sandbox.copying import instances, library_objects, load_context, stdlib_objects, uncopyable
from nbgpudiag.sandbox.copying.buffers import BufferWriter
from nbgpudiag.sandbox.copying.definitions import DefinitionReducer, top_level_package
from nbgpudiag.sandbox.copying.reduction import Reducer
from nbgpudiag.sandbox.copying.tensors import TensorReducer
from nbgpudiag.sandbox.exceptions import Ended, Refused
from nbgpudiag.sandbox.placeholder import Missing, Placeholder, class_name, needs_kernel
from nbgpudiag.sandbox.state import contents
from nbgpudiag.sandbox.state.library_state import LibraryVariables, Place, library_variables
from nbgpudiag.sandbox.state.rewind import Rewound

_SENTINELS = (object, contextvars.ContextVar)
# Their variables point at whatever the user did last.
_PACKAGES_WITHOUT_CONSTANTS = ("sys", "builtins", "IPython", "ipykernel", "nbgpudiag", "wandb", "mlflow")


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes entries that share their objects. It only reads the originals, and runs no code of the user's.

    `shared` is a list if the copy is for the kernel's own process, and gets the objects that have no copy.
    With `flat`, an object's contents go into a later entry, so that long chains need no recursion.
    """

    def __init__(
        self,
        file: Any,
        namespace: dict[str, Any],
        rewound: Rewound,
        on_notebook_code: Callable[[types.CodeType], None],
        *,
        shared: list[Any] | None,
        uncopyable_classes: set[str],
        flat: bool,
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.variable = ""  # the one that is being written
        self.buffers = BufferWriter()
        self.definitions = DefinitionReducer(namespace, rewound.contents, on_notebook_code)
        self.tensors = TensorReducer(self.buffers, rewound.devices)
        self.unfilled: deque[tuple[Any, Any]] = deque()  # with `flat`: objects, each with its contents
        self.unshared: dict[str, str] = {}  # the classes that got a placeholder, each with a variable
        self._earlier = rewound.contents
        self._shared = shared
        self._uncopyable_classes = uncopyable_classes
        self._flat = flat
        self._reducers: dict[type, Reducer] = {}
        self._constants: dict[str, dict[int, list[Place]]] = {}

    def reducer_override(self, value: Any) -> Any:
        """Pickle's hook, which it calls for every object other than the built-in scalars and containers."""
        cls = type(value)
        if cls not in self._reducers:
            self._reducers[cls] = self._choose(cls)
        try:
            reduced = self._reducers[cls](value)
        except (Ended, Refused, MemoryError, RecursionError):
            raise
        except Exception:
            reduced = None
        if reduced is None:
            return self._constant(value) or self._without_copy(value)
        return reduced

    def release(self) -> None:
        """Break its reference cycle, so that it does not keep the user's tensors until the next garbage collection."""
        self._reducers.clear()

    def _choose(self, cls: type) -> Reducer:
        """Return the reducer for a class's instances. The first rule that applies decides."""
        if cls is types.FunctionType:
            return self._function
        if issubclass(cls, type):
            return self.definitions.reduce_class
        if issubclass(cls, types.ModuleType):
            return self.definitions.reduce_module
        if cls is types.CodeType:  # cloudpickle would drop its file name, by which the user's lines are known
            return lambda code: (marshal.loads, (marshal.dumps(code),))
        if cls is types.CellType:
            return self.definitions.reduce_cell
        if cls is Missing or cls.__module__.startswith("nbgpudiag.sandbox.") or issubclass(cls, enum.Enum):
            return _as_usual
        if class_name(cls) in self._uncopyable_classes:
            return _no_copy
        if issubclass(cls, torch.Tensor):
            return self.tensors.reduce_tensor
        if issubclass(cls, torch.UntypedStorage):
            return self.tensors.reduce_storage
        if issubclass(cls, torch.TypedStorage):
            return self.tensors.reduce_typed_storage
        if issubclass(cls, np.ndarray) and (cls is np.memmap or cls.__reduce__ is np.ndarray.__reduce__):
            return self.tensors.reduce_array
        if cls is memoryview:
            return self.tensors.reduce_memory_view
        if cls is mmap.mmap:
            return self.tensors.reduce_memory_map
        if cls.__module__ in ("numpy", "torch") and issubclass(cls, contents.IMMUTABLE):
            return _as_usual
        reduce = self._choose_for_instances(cls)
        if hasattr(cls, "flush") or cls.__name__ == "DisableOnWriteError":
            return lambda value: stdlib_objects.reduce_stream(value) or reduce(value)
        return reduce

    def _choose_for_instances(self, cls: type) -> Reducer:
        if special := library_objects.reducer_for(cls):
            return special
        if special := stdlib_objects.reducer_for(cls):
            return lambda value: self._constant(value) or special(value)
        if cls in self._dispatch_table:
            return _as_usual
        if uncopyable.is_never_copied(cls):
            return _no_copy
        reduce = self._raw if instances.is_copied_raw(cls) else self._by_own_hooks
        if is_users_module(cls.__module__):
            return reduce
        return lambda value: self._constant(value) or reduce(value)

    def _function(self, function: types.FunctionType) -> Any:
        if original := vars(function).get("diverted_from"):  # left over from a rerun inside the kernel
            return _same, (original,)
        reduced = self.definitions.reduce_function(function)
        if reduced is NotImplemented:
            return reduced
        return library_objects.compiled_function(function) or reduced

    def _raw(self, value: Any) -> Any:
        found = self._earlier.get(id(value)) or contents.read(value)
        reduced = instances.reduce_raw(value, found)
        if not self._flat:
            return reduced
        make, arguments, *rest = reduced
        if rest:
            state, *_ = rest
            self.unfilled.append((value, state))
        return make, arguments

    def _by_own_hooks(self, value: Any) -> Any:
        try:
            return instances.reduce_by_own_hooks(value, self._earlier.get(id(value)))
        except (TypeError, NotImplementedError, RuntimeError, pickle.PicklingError):
            if not contents.is_plain(type(value)):
                raise
        return self._raw(value)

    def _constants_of(self, package: str) -> dict[int, list[Place]]:
        """The places of a library's global objects, by their ids. For "builtins", the bare sentinels of any library."""
        if package not in self._constants:
            self._constants[package] = self._index_constants(package)
        return self._constants[package]

    def _index_constants(self, package: str) -> dict[int, list[Place]]:
        only_sentinels = package == "builtins"
        places: dict[int, list[Place]] = {}
        for module, variables in self.libraries.items():
            modules_package = top_level_package(module)
            if modules_package in _PACKAGES_WITHOUT_CONSTANTS:
                continue
            if modules_package != package and not only_sentinels:
                continue
            for name, value in variables.items():
                if not only_sentinels or type(value) in _SENTINELS:
                    places.setdefault(id(value), []).append(Place(module, (name,)))
        return places

    @cached_property
    def libraries(self) -> LibraryVariables:
        """The variables of every library module. They are read once for a copy, since there are thousands."""
        return library_variables()

    def _constant(self, value: Any) -> Any:
        """By name, for a library's sentinel or singleton, which the library recognizes by its identity."""
        cls = type(value)
        if cls in _SENTINELS:
            package = "builtins"
        elif hasattr(cls, "cache_info"):  # an `lru_cache` belongs to its function's package
            package = top_level_package(getattr(value, "__module__", None))
        else:
            package = top_level_package(cls.__module__)
        places = self._constants_of(package).get(id(value))
        if not places:
            return None
        return _find_constant, (places, class_name(cls))

    def _without_copy(self, value: Any) -> Any:
        """Reduce an object that has no copy: to a placeholder, or inside the kernel to the object itself."""
        if reason := uncopyable.refusal(self.variable, value):
            return Missing(reason).__reduce__()
        name = class_name(type(value))
        if self._shared is None:
            self.unshared.setdefault(name, self.variable)
            return Placeholder, (needs_kernel(self.variable, name),)
        self._shared.append(value)
        return _find_shared, (len(self._shared) - 1,)


def _as_usual(_: Any) -> Any:
    return NotImplemented


def _no_copy(_: Any) -> None:
    return None


def _same(value: Any) -> Any:
    return value


def _find_shared(number: int) -> Any:
    return load_context.current.get().shared[number]


def _find_constant(places: list[Place], name: str) -> Any:
    for place in sorted(places, key=lambda place: place.module not in sys.modules):
        try:
            if class_name(type(value := place.get())) == name:
                return value
        except (ImportError, AttributeError):
            continue
    return Placeholder(needs_kernel(load_context.current.get().variable, name))
