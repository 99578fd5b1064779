"""The cheap part of the state before a cell: bindings, counters and containers.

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
from nbgpudiag.sandbox.state import contents
from nbgpudiag.sandbox.state.contents import IMMUTABLE, Contents
from nbgpudiag.sandbox.state.reach import Reach, replaced_by
from nbgpudiag.sandbox.state.spool import Spool, Spooled
from nbgpudiag.sandbox.user_objects import is_users, is_users_function

MOST_ENTRIES = 60_000  # about 0.1 s; a Trainer with a model of 1,000 modules needs half
LONG = 2_000  # entries; a longer container is data, not counters
WIDE = 64  # entries; what a wider container holds is looked at last
SMALL = 64  # elements; an array up to this size may be counters, and keeps its values
SHORT_TEXT = 4096  # characters; a longer string is data
MOST_TEXT = 4 * 2**20  # characters, of all the strings that are kept
SMALL_NATIVE_BYTES = 1024  # such as a date or a decimal
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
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
    """One object as the cell found it. In `contents`, mutable objects are notes in their turn."""

    __slots__ = ("address", "cls", "contents", "find", "layout", "length", "maxlen", "saved", "variable")

    def __init__(self, variable: str, value: Any) -> None:
        self.variable = variable  # through which the cell reaches it
        self.address = id(value)
        self.cls: Any = None  # its class, or that class's note
        self.find: Callable[[], Any] | None = None  # gives the object, while that is alive
        self.contents: Contents | None = None
        self.saved: Spooled | Any | None = None  # a copy, where the value itself was kept
        self.layout: ArrayLayout | None = None
        self.length: int | None = None  # of a long list
        self.maxlen: int | None = None  # of a deque


@dataclass(frozen=True)
class InitialState:
    variables: dict[str, Any]  # each a Note, or the value itself if that is immutable or a library's
    modules: dict[str, SavedObject]  # the user's own, by name
    read_only: frozenset[str]  # the variables that the cell reads and never assigns
    data_bytes: int  # of the tensors and arrays that were met

    @classmethod
    def of(cls, namespace: dict[str, Any], code: types.CodeType) -> InitialState:
        writer = _Writer(namespace, code)
        writer.finish()
        read_only = (writer.reach.read - writer.reach.assigned) & writer.variables.keys()
        return cls(writer.variables, writer.modules, frozenset(read_only), writer.data_bytes)


Queue = deque[tuple[Any, SavedObject]]


class _Writer:
    """Goes breadth first, so that what lies nearest to the variables is written down before the budget ends."""

    def __init__(self, namespace: dict[str, Any], code: types.CodeType) -> None:
        self.reach = Reach(namespace)
        self.variables: dict[str, Any] = {}
        self.modules: dict[str, SavedObject] = {}
        self.data_bytes = 0
        self._notes: dict[int, tuple[Any, SavedObject]] = {}
        self._entered: dict[type, bool] = {}
        self._near: Queue = deque()
        self._far: Queue = deque()
        self._entries_left = MOST_ENTRIES
        self._text_left = MOST_TEXT
        self._replaced = replaced_by(code)
        self._spool = Spool()
        self._follow(code)

    def finish(self) -> None:
        while self._entries_left > 0 and (queue := self._near or self._far):
            value, note = queue.popleft()
            self._write(value, note, queue)

    def _follow(self, code: types.CodeType) -> None:
        for name in self.reach.follow(code):
            self.variables[name] = self._note(self.reach.namespace[name], name, self._near, key=name)
        for name in self.reach.imported:
            self._note_module(name)

    def _note_module(self, name: str) -> None:
        if name != "__main__" and name in sys.modules and name not in self.modules and is_users(name):
            self.modules[name] = self._note(sys.modules[name], name, self._far)

    def _note(self, value: Any, variable: str, queue: Queue, key: Any = None) -> Any:
        """The note for a value that stands under `key` in its holder, or the value itself if it needs none."""
        if self._is_kept_whole(value):
            return value
        if id(value) in self._notes:
            return self._notes[id(value)][1]
        cls = type(value)
        note = SavedObject(variable, value)
        self._notes[id(value)] = value, note
        note.cls = cls if issubclass(cls, type) else self._note(cls, variable, self._near)
        is_long = issubclass(cls, _CONTAINERS) and _length(value) > LONG
        if issubclass(cls, torch.Tensor | np.ndarray):
            self._note_numbers(value, note)
        elif is_long and cls is list:
            note.length = len(value)
        elif (generator := _copy_of_generator(value)) is not None:
            note.saved = generator
        elif cls not in (str, bytes):
            note.find = _finder(value)
            if not is_long and self._enters(value):
                queue.append((value, note))
        is_data = is_long or issubclass(cls, torch.Tensor | np.ndarray | str | bytes)
        if is_data and note.saved is None and type(key) is str and key in self._replaced:
            note.saved = self._spool.keep(value)
        return note

    def _is_kept_whole(self, value: Any) -> bool:
        cls = type(value)
        if cls in (str, bytes) and len(value) > WIDE:
            self._text_left -= min(len(value), SHORT_TEXT)
            return len(value) <= SHORT_TEXT and self._text_left > 0
        if issubclass(cls, IMMUTABLE) or cls is weakref.ref:
            return True
        if issubclass(cls, type):
            return not is_users(value.__module__)
        if issubclass(cls, types.ModuleType):
            name = vars(value).get("__name__")
            return name == "__main__" or not is_users(name)
        return value is self.reach.namespace or value is sys.modules

    def _note_numbers(self, value: Any, note: SavedObject) -> None:
        if isinstance(value, np.ndarray):
            note.layout = ArrayLayout(value.shape)
            self.data_bytes += value.nbytes if type(value) is np.ndarray else 0
            if type(value) is np.ndarray and value.size <= SMALL and not value.dtype.hasobject:
                note.saved = value.copy()
        elif type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            if value.is_nested:
                return
            note.layout = ArrayLayout(tuple(value.shape), value.dtype, value.device, value.requires_grad)
            self.data_bytes += value.numel() * value.element_size()
            if type(value) is torch.Tensor and value.is_cpu and value.numel() == 1 and not value.requires_grad:
                note.saved = value.clone()

    def _enters(self, value: Any) -> bool:
        cls = type(value)
        if cls not in self._entered:
            special = issubclass(cls, type | tuple) or cls in (types.FunctionType, types.MethodType, types.ModuleType)
            module = str(cls.__module__)
            is_listed = bool(_NOT_ENTERED.match(module)) or module in _SHARED_STATE_MODULES
            machinery = is_listed and not issubclass(cls, torch.nn.Module)
            self._entered[cls] = special or (contents.is_plain(cls) and not machinery)
        return self._entered[cls]

    def _write(self, value: Any, note: SavedObject, queue: Queue) -> None:
        found = self._read(value)
        if found is None:
            return
        _, attributes, items = found
        if issubclass(type(value), torch.optim.Optimizer):
            attributes.pop("state", None)  # it belongs to the current weights
        if issubclass(type(value), deque):
            note.maxlen = value.maxlen
        if items and len(items) > WIDE:
            queue = self._far
        self._entries_left -= len(attributes) + len(items or ())
        attributes = {name: self._note(one, note.variable, queue, name) for name, one in attributes.items()}
        if isinstance(items, dict):
            items = {key: self._note(one, note.variable, queue, key) for key, one in items.items()}
        elif items is not None:
            items = [self._note(one, note.variable, queue) for one in items]
        note.contents = Contents(note.cls, attributes, items)

    def _read(self, value: Any) -> Contents | None:
        """None for an object whose current contents will have to do."""
        if type(value) is types.FunctionType:
            if value.__globals__ is self.reach.namespace:
                self._follow(value.__code__)
            elif is_users_function(value):
                self._note_module(value.__globals__.get("__name__", ""))
            elif "__wrapped__" not in vars(value):  # or else it may be a decorated function of the user's
                return None
        found = read_any(value)
        keys = found.items if isinstance(found.items, dict) or issubclass(found.cls, set) else None
        return found if not keys or _are_immutable(keys) else None  # keyed by objects, as an optimizer's state is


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
    return all(issubclass(type(key), IMMUTABLE) or (type(key) is tuple and _are_immutable(key)) for key in keys)


def _finder(value: Any) -> Callable[[], Any] | None:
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
    if is_native and not is_users(type(value).__module__) and sys.getsizeof(value) <= SMALL_NATIVE_BYTES:
        return lambda: value
    return None


def _copy_of_generator(value: Any) -> Any:
    """A copy of a generator of random or consecutive numbers, in its current state; None for other values."""
    cls = type(value)
    if cls is itertools.count:
        return copy_of_count(value)
    if cls is torch.Generator and value.device.type == "cpu":
        return torch.Generator().set_state(value.get_state())
    if issubclass(cls, _GENERATORS) and cls is not random.SystemRandom and not is_users(cls.__module__):
        return copy.deepcopy(value)
    return None


def count_arguments(count: Any) -> tuple[float, ...]:
    """The arguments that make this `itertools.count` again. Python 3.14 has no other way to copy one."""
    numbers = repr(count).removeprefix("count(").removesuffix(")").split(",")
    return tuple(float(number) if "." in number else int(number) for number in numbers)


def copy_of_count(count: Any) -> Any:
    with suppress(ValueError):
        return itertools.count(*count_arguments(count))
    return None
