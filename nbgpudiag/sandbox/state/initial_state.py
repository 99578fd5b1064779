"""Saves the cheap part of the state before a cell: bindings, counters and containers. `rewind` reads it back.

It keeps nothing large alive, and holds no reference to an array or a tensor, not even a weak one: those would make
`ndarray.resize` and `torch.utils.swap_tensors` fail. Weights are not kept, as a rerun starts from the current ones.
"""

from __future__ import annotations

import copy
import gc
import itertools
import random
import re
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nbgpudiag import frameworks
from nbgpudiag.runtime.user_code import is_users_function, is_users_module
from nbgpudiag.sandbox.state import contents, counters
from nbgpudiag.sandbox.state.contents import IMMUTABLE, Contents
from nbgpudiag.sandbox.state.reach import Reach, replaced_by
from nbgpudiag.sandbox.state.spool import Spool, Spooled

MOST_ENTRIES = 60_000  # about 0.1 s; a Trainer with a model of 1,000 modules needs half
LONG_CONTAINER = 2_000  # entries; a longer container is data, not counters
WIDE_CONTAINER = 64  # entries; what a wider container holds is looked at last
SMALL_ARRAY = 64  # elements; an array up to this size may be counters, and keeps its values
TINY_TEXT = 64  # characters; such a string is always kept, and is not counted against MOST_TEXT
SHORT_TEXT = 4096  # characters; a longer string is data
MOST_TEXT = 4 * 2**20  # characters, of all the strings that are kept
SMALL_NATIVE_BYTES = 1024  # such as a date or a decimal
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_ARRAYS = (torch.Tensor, np.ndarray)
_TEXT = (str, bytes)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
# Machinery and large structures that hold no counters of a training loop.
_NOT_ENTERED = re.compile(
    r"(nbgpudiag|IPython|ipykernel|ipywidgets|traitlets|jupyter_client|comm|zmq|tornado|asyncio|threading|queue"
    r"|concurrent|multiprocessing|subprocess|socket|ssl|logging|_frozen_importlib\w*|importlib|typing|ctypes|bokeh"
    r"|weakref|_weakrefset|os|matplotlib|pandas|PIL|pyarrow|datasets|h5py|triton|tensorboard|wandb|mlflow|comet_ml"
    r"|neptune|clearml|aim|urllib3|requests|httpx|botocore|fsspec"
    r"|torch\.(_dynamo|_inductor|_ops|fx|jit|profiler|distributed\.distributed_c10d))(\.|$)"
)
# A framework's shared state is carried whole by `library_state`.
_SHARED_STATE_MODULES = {name.rpartition(".")[0] for name in frameworks.shared_state_classes()}


@dataclass(frozen=True)
class ArrayLayout:
    """A tensor's or array's shape, and a tensor's type of element and device."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    requires_grad: bool = False


class SavedObject:
    """One object as the cell found it. In `contents`, each mutable object is a `SavedObject` in its turn."""

    __slots__ = ("address", "cls", "contents", "copy", "layout", "length", "maxlen", "reference", "variable")

    def __init__(self, variable: str, value: Any) -> None:
        self.variable = variable  # through which the cell reaches the object
        self.address = id(value)
        self.cls: Any = None  # its class, or the SavedObject of a class of the user's
        self.reference: Callable[[], Any] | None = None  # returns the object, or None once that has died
        self.contents: Contents | None = None
        self.copy: Spooled | Any | None = None  # where the value itself was kept
        self.layout: ArrayLayout | None = None
        self.length: int | None = None  # of a long list
        self.maxlen: int | None = None  # of a deque


@dataclass(frozen=True)
class InitialState:
    """The variables and modules that a cell can reach, as they were before it ran."""

    variables: dict[str, Any]  # each a SavedObject, or the value itself if that is immutable or a library's
    modules: dict[str, SavedObject]  # the user's own, by name
    read_only: frozenset[str]  # the variables that the cell reads and never assigns
    data_bytes: int  # of the tensors and arrays that were met

    @classmethod
    def of(cls, namespace: dict[str, Any], code: types.CodeType) -> InitialState:
        """Save what `code` can reach in `namespace`."""
        saver = _StateSaver(namespace, code)
        saver.save_queued_contents()
        never_assigned = saver.reach.read - saver.reach.assigned
        read_only = frozenset(never_assigned & saver.variables.keys())
        return cls(saver.variables, saver.modules, read_only, saver.data_bytes)


_Queue = deque[tuple[Any, SavedObject]]  # objects whose contents are still to be saved


class _StateSaver:
    """Walks breadth first, so that what lies nearest to the variables is saved before the budget ends."""

    def __init__(self, namespace: dict[str, Any], code: types.CodeType) -> None:
        self.reach = Reach(namespace)
        self.variables: dict[str, Any] = {}
        self.modules: dict[str, SavedObject] = {}
        self.data_bytes = 0
        self._saved: dict[int, SavedObject] = {}  # by the object's id
        self._alive: list[Any] = []  # keeps those ids valid during the walk
        self._enterable: dict[type, bool] = {}
        self._near: _Queue = deque()
        self._far: _Queue = deque()  # served only when `_near` is empty
        self._entries_left = MOST_ENTRIES
        self._text_left = MOST_TEXT
        self._replaced_names = replaced_by(code)
        self._spool = Spool()
        self._save_names_in(code)

    def save_queued_contents(self) -> None:
        """Walk on until nothing is queued, or the budget has been spent."""
        while self._entries_left > 0:
            queue = self._near or self._far
            if not queue:
                return
            value, saved = queue.popleft()
            self._save_contents(value, saved, queue)

    def _save_names_in(self, code: types.CodeType) -> None:
        for name in self.reach.follow(code):
            value = self.reach.namespace[name]
            self.variables[name] = self._save(value, name, self._near, key=name)
        for name in self.reach.imported:
            self._save_module(name)

    def _save_module(self, name: str) -> None:
        if name == "__main__" or name in self.modules:
            return
        if name in sys.modules and is_users_module(name):
            self.modules[name] = self._save(sys.modules[name], name, self._far)

    def _save(self, value: Any, variable: str, queue: _Queue, key: Any = None) -> Any:
        """Return the SavedObject for a value that stands under `key` in its holder, or the value if it needs none."""
        if self._is_kept_whole(value):
            return value
        if id(value) in self._saved:
            return self._saved[id(value)]

        saved = SavedObject(variable, value)
        self._saved[id(value)] = saved
        self._alive.append(value)
        cls = type(value)
        saved.cls = cls if issubclass(cls, type) else self._save(cls, variable, self._near)

        is_array = issubclass(cls, _ARRAYS)
        is_long = issubclass(cls, _CONTAINERS) and _length(value) > LONG_CONTAINER
        if is_array:
            self._save_array(value, saved)
        elif is_long and cls is list:
            saved.length = len(value)
        elif (generator := _copy_of_generator(value)) is not None:
            saved.copy = generator
        elif cls not in _TEXT:
            saved.reference = _harmless_reference(value)
            if not is_long and self._can_enter(cls):
                queue.append((value, saved))

        # Data that the cell replaces dies with its old binding, so it goes to a file.
        is_data = is_array or is_long or issubclass(cls, _TEXT)
        will_be_replaced = type(key) is str and key in self._replaced_names
        if is_data and will_be_replaced and saved.copy is None:
            saved.copy = self._spool.keep(value)
        return saved

    def _is_kept_whole(self, value: Any) -> bool:
        """Whether the value itself is kept: it is immutable and small, or belongs to a library."""
        cls = type(value)
        if cls in _TEXT and len(value) > TINY_TEXT:
            self._text_left -= min(len(value), SHORT_TEXT)
            return len(value) <= SHORT_TEXT and self._text_left > 0
        if issubclass(cls, IMMUTABLE) or cls is weakref.ref:
            return True
        if issubclass(cls, type):
            return not is_users_module(value.__module__)
        if issubclass(cls, types.ModuleType):
            name = vars(value).get("__name__")
            return name == "__main__" or not is_users_module(name)
        return value is self.reach.namespace or value is sys.modules

    def _save_array(self, value: Any, saved: SavedObject) -> None:
        """Save the layout of an array or a tensor, and the values of one so small that it may be a counter."""
        cls = type(value)
        if isinstance(value, np.ndarray):
            saved.layout = ArrayLayout(value.shape)
            if cls is np.ndarray:
                self.data_bytes += value.nbytes
                if value.size <= SMALL_ARRAY and not value.dtype.hasobject:
                    saved.copy = value.copy()
            return

        if cls not in (torch.Tensor, torch.nn.Parameter):
            return
        if value.layout != torch.strided or value.is_nested:
            return
        saved.layout = ArrayLayout(tuple(value.shape), value.dtype, value.device, value.requires_grad)
        self.data_bytes += value.numel() * value.element_size()
        is_host_scalar = cls is torch.Tensor and value.is_cpu and value.numel() == 1
        if is_host_scalar and not value.requires_grad:
            saved.copy = value.clone()

    def _can_enter(self, cls: type) -> bool:
        if cls not in self._enterable:
            self._enterable[cls] = _has_contents_worth_saving(cls)
        return self._enterable[cls]

    def _save_contents(self, value: Any, saved: SavedObject, queue: _Queue) -> None:
        found = self._read(value)
        if found is None:
            return
        _, attributes, items = found
        if issubclass(type(value), torch.optim.Optimizer):
            attributes.pop("state", None)  # it belongs to the current weights
        if issubclass(type(value), deque):
            saved.maxlen = value.maxlen

        item_count = len(items or ())
        if item_count > WIDE_CONTAINER:
            queue = self._far
        self._entries_left -= len(attributes) + item_count

        variable = saved.variable
        attributes = {name: self._save(member, variable, queue, name) for name, member in attributes.items()}
        if isinstance(items, dict):
            items = {key: self._save(item, variable, queue, key) for key, item in items.items()}
        elif items is not None:
            items = [self._save(item, variable, queue) for item in items]
        saved.contents = Contents(saved.cls, attributes, items)

    def _read(self, value: Any) -> Contents | None:
        """Return an object's contents, or None if a rerun must make do with its current ones."""
        if type(value) is types.FunctionType:
            if value.__globals__ is self.reach.namespace:
                self._save_names_in(value.__code__)
            elif is_users_function(value):
                self._save_module(value.__globals__.get("__name__", ""))
            elif "__wrapped__" not in vars(value):  # or else it may be a decorated function of the user's
                return None
        found = read_any(value)
        is_hashed = isinstance(found.items, dict) or issubclass(found.cls, set)
        if is_hashed and found.items and not _are_immutable(found.items):
            return None  # keyed by objects, as an optimizer's state is
        return found


def _has_contents_worth_saving(cls: type) -> bool:
    if issubclass(cls, type | tuple):
        return True
    if cls in (types.FunctionType, types.MethodType, types.ModuleType):
        return True
    module = str(cls.__module__)
    is_machinery = _NOT_ENTERED.match(module) or module in _SHARED_STATE_MODULES
    if is_machinery and not issubclass(cls, torch.nn.Module):
        return False
    return contents.is_plain(cls)


def read_any(value: Any) -> Contents:
    """`contents.read`, extended to classes, modules, tuples, methods and functions."""
    cls = type(value)
    if issubclass(cls, type | types.ModuleType):
        return Contents(cls, contents.members_of(value))
    if issubclass(cls, tuple):
        return Contents(cls, {}, list(tuple.__iter__(value)))
    if cls is types.MethodType:
        return Contents(cls, {}, [value.__func__, value.__self__])
    if cls is types.FunctionType:
        return Contents(cls, dict(vars(value)), contents.closure_of(value))
    return contents.read(value)


def _length(container: Any) -> int:
    base: Any = next(base for base in _CONTAINERS if issubclass(type(container), base))
    return int(base.__len__(container))


def _are_immutable(keys: Collection[Any]) -> bool:
    for key in keys:
        if issubclass(type(key), IMMUTABLE):
            continue
        if type(key) is not tuple or not _are_immutable(key):
            return False
    return True


def _harmless_reference(value: Any) -> Callable[[], Any] | None:
    """A reference that keeps nothing else alive: a weak one, or a strong one to an object that holds nothing."""
    if type(value) is types.FunctionType and not (value.__closure__ or value.__defaults__ or vars(value)):
        return lambda: value
    if type(value) is types.BuiltinFunctionType and isinstance(value.__self__, types.ModuleType | None):
        return lambda: value
    if type(value) is types.MethodType:
        return None
    with suppress(TypeError):
        return weakref.ref(value)
    is_native = not issubclass(type(value), _CONTAINERS) and not gc.is_tracked(value)
    if is_native and not is_users_module(type(value).__module__) and sys.getsizeof(value) <= SMALL_NATIVE_BYTES:
        return lambda: value
    return None


def _copy_of_generator(value: Any) -> Any:
    """A copy of a generator of random or consecutive numbers, in its current state; None for other values."""
    cls = type(value)
    if cls is itertools.count:
        return counters.copy_of(value)
    if cls is torch.Generator and value.device.type == "cpu":
        return torch.Generator().set_state(value.get_state())
    if issubclass(cls, _GENERATORS) and cls is not random.SystemRandom and not is_users_module(cls.__module__):
        return copy.deepcopy(value)
    return None
