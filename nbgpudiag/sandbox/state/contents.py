"""Reads and fills the attributes and items of plain Python objects, without running any code of theirs."""

from __future__ import annotations

import enum
import re
import types
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

IMMUTABLE = (
    *(type(None), int, float, complex, str, bytes, range, slice, enum.Enum, PurePath, re.Pattern),
    *(np.generic, np.dtype, torch.dtype, torch.device, torch.Size, types.CodeType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
)
_PLAIN_BASES = (object, dict, OrderedDict, defaultdict, list, set, deque, types.SimpleNamespace)
HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE, which every class that is written in Python has
_POINTER_BYTES = tuple.__itemsize__
_DICT_AND_WEAKREF_POINTERS = 2  # all that a Python class adds to an instance, besides its slots


class Contents(NamedTuple):
    """An object's class and what it holds. `items` is a dict for a mapping, a list for other containers."""

    cls: type
    attributes: dict[str, Any]
    items: dict[Any, Any] | list[Any] | None = None


def native_base(cls: type) -> type:
    """The nearest base class that is written in C."""
    for base in cls.__mro__:
        if not base.__flags__ & HEAP_TYPE or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType):
            return base
    return object


def is_plain(cls: type) -> bool:
    """Whether an instance consists of nothing but its `Contents`."""
    base = native_base(cls)
    if base not in _PLAIN_BASES or cls is object:
        return False
    # A native class may inherit `__new__` and still have fields of its own.
    pointers = len(_slots(cls)) + _DICT_AND_WEAKREF_POINTERS
    if cls.__basicsize__ > base.__basicsize__ + pointers * _POINTER_BYTES:
        return False
    return not any(_has_native_methods(owner) for owner in cls.__mro__ if owner not in base.__mro__)


def _has_native_methods(cls: type) -> bool:
    native = (types.WrapperDescriptorType, types.MethodDescriptorType)
    return any(isinstance(member, native) and member.__objclass__ is cls for member in vars(cls).values())


def _slots(cls: type) -> dict[str, Any]:
    """Return the descriptors of a class's slots by name. A defaultdict's `default_factory` counts as one."""
    slots = {}
    for owner in reversed(cls.__mro__):
        if "__slots__" not in vars(owner) and owner is not defaultdict:
            continue
        for name, member in vars(owner).items():
            if type(member) is types.MemberDescriptorType:
                slots[name] = member
    return slots


def copy_attributes(value: Any) -> dict[str, Any]:
    """Return a new dict of an object's attributes, slots included. `passive.attributes` is its live `__dict__`."""
    found: dict[str, Any] = {}
    with suppress(AttributeError):
        found.update(dict.items(object.__getattribute__(value, "__dict__")))
    for name, slot in _slots(type(value)).items():
        with suppress(AttributeError):  # not set
            found[name] = slot.__get__(value)
    return found


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    """Store attributes in an object's slots or `__dict__`, without calling its `__setattr__`."""
    slots = _slots(type(value))
    for name, attribute in attributes.items():
        if name in slots:
            slots[name].__set__(value, attribute)
        else:
            dict.__setitem__(object.__getattribute__(value, "__dict__"), name, attribute)


def read(value: Any) -> Contents:
    """A shallow copy of a plain object's contents."""
    cls = type(value)
    items: dict[Any, Any] | list[Any] | None = None
    if issubclass(cls, OrderedDict):
        items = dict(OrderedDict.items(value))
    elif issubclass(cls, dict):
        items = dict(dict.items(value))
    elif issubclass(cls, list | set | deque):
        base: Any = native_base(cls)
        items = list(base.__iter__(value))
    return Contents(cls, copy_attributes(value), items)


def blank(cls: type, maxlen: int | None = None) -> Any:
    """An empty instance of a plain class. `maxlen` is a deque's."""
    base: Any = native_base(cls)
    value = base.__new__(cls)
    if base is deque:
        deque.__init__(value, (), maxlen)
    return value


def fill(value: Any, contents: tuple[Any, dict[str, Any], Any]) -> None:
    """Put contents into a blank instance."""
    _, attributes, items = contents
    set_attributes(value, attributes)
    if not items:
        return
    base: Any = native_base(type(value))
    if issubclass(base, dict):
        for key, item in items.items():
            base.__setitem__(value, key, item)
    elif base is set:
        set.update(value, items)
    else:
        base.extend(value, items)


def members_of(space: type | types.ModuleType) -> dict[str, Any]:
    """What a class or module defines, without the interpreter's own entries."""
    return {name: member for name, member in vars(space).copy().items() if not name.startswith(("__", "_abc_"))}


def closure_of(function: types.FunctionType) -> dict[int, Any]:
    """A function's free variables by position, without those that are not bound."""
    values = {}
    for position, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):
            values[position] = cell.cell_contents
    return values
