"""Works out from an initial state how the variables looked at the cell's start. The user's objects are only read."""

from __future__ import annotations

import operator
import types
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from nbgpudiag.sandbox.placeholder import Missing
from nbgpudiag.sandbox.state import contents
from nbgpudiag.sandbox.state.contents import Contents
from nbgpudiag.sandbox.state.initial_state import ArrayLayout, InitialState, SavedObject, read_any
from nbgpudiag.sandbox.state.spool import Spooled

_NOTHING: Any = object()  # no such object, where None is a value like any other
LOST_WEIGHT_SCALE = 0.02  # the usual spread of fresh weights


@dataclass
class Rewound:
    """The variables at the cell's start.

    A living object is never changed back. `contents` and `devices` say how it differed then, by its id, and the
    pickler writes those in place of the current ones.
    """

    variables: dict[str, Any] = field(default_factory=dict)
    contents: dict[int, Contents] = field(default_factory=dict)
    devices: dict[int, torch.device] = field(default_factory=dict)
    alive: list[Any] = field(default_factory=list)  # keeps those ids valid


@dataclass(frozen=True)
class LostParameter:
    """Stands for the weights of a layer that the cell has replaced. A copy has fresh ones of the same shape."""

    layout: ArrayLayout

    def __reduce__(self) -> tuple[Any, ...]:
        return _fresh_parameter, (self.layout,)


def _fresh_parameter(layout: ArrayLayout) -> torch.nn.Parameter:
    values = (torch.randn(layout.shape) * LOST_WEIGHT_SCALE).to(layout.device, layout.dtype)
    return torch.nn.Parameter(values, layout.requires_grad)


def rewind(initial_state: InitialState, namespace: dict[str, Any], to_host: bool) -> Rewound:
    """Return the variables as the cell found them.

    With `to_host`, tensors that have moved to a GPU since the start count as being on the CPU again.
    """
    rewinder = _Rewinder(to_host)
    for name, saved in initial_state.variables.items():
        rewinder.result.variables[name] = rewinder.resolve(saved, namespace.get(name, _NOTHING))
    for saved in initial_state.modules.values():
        rewinder.resolve(saved, _NOTHING)
    rewinder.finish()
    return rewinder.result


class _PendingContents(NamedTuple):
    """An object that has been found or rebuilt, and whose saved contents are still to be resolved."""

    saved: SavedObject
    target: Any
    current: Any  # what stands in its place at present
    is_rebuilt: bool  # `target` is a blank of our own, and so may be filled


class _Rewinder:
    """Finds the object for each SavedObject.

    It takes the first that it can have: the saved copy, the original if that is alive, an object rebuilt from the
    saved contents, or the object of the same class that stands in the original's place.
    """

    def __init__(self, to_host: bool) -> None:
        self.result = Rewound()
        self._to_host = to_host
        self._resolved: dict[SavedObject, Any] = {}
        self._pending: deque[_PendingContents] = deque()
        self._optimizers: list[tuple[dict[str, Any], Any]] = []  # each one's earlier attributes and current `state`
        self._rebuilt: list[tuple[Any, Contents]] = []

    def resolve(self, saved: Any, current: Any) -> Any:
        """Return the object that `saved` stands for. `current` is what stands in the same place at present."""
        if type(saved) is not SavedObject:
            return saved
        if saved not in self._resolved:
            found = self._find(saved, current)
            if found is _NOTHING:
                return Missing(
                    f"`{saved.variable}` as the cell found it, or a part of it, no longer exists: a run keeps no data "
                    "alive. Make it inside the cell, or run the cells that make it and then this one again."
                )
            self._resolved[saved] = found
        return self._resolved[saved]

    def _find(self, saved: SavedObject, current: Any) -> Any:
        if isinstance(saved.copy, Spooled):
            return saved.copy.load()
        if saved.copy is not None:
            return current if _has_saved_values(saved, current) else saved.copy

        cls = self.resolve(saved.cls, type(current))
        if not isinstance(cls, type):
            return _NOTHING
        if issubclass(cls, torch.Tensor | np.ndarray):
            return self._find_array(saved, cls, current)
        if saved.contents and issubclass(cls, tuple | types.MethodType):
            return self._rebuild_immutable(cls, saved.contents, current)

        original = saved.reference() if saved.reference else None
        if original is not None:
            if saved.contents:
                self._pending.append(_PendingContents(saved, original, original, is_rebuilt=False))
            return original

        if saved.contents and contents.is_plain(cls) and not hasattr(cls, "__del__"):
            rebuilt = contents.blank(cls, saved.maxlen)
            self._pending.append(_PendingContents(saved, rebuilt, current, is_rebuilt=True))
            return rebuilt

        if type(current) is not cls:
            return _NOTHING
        if saved.length is not None and isinstance(current, list) and len(current) > saved.length:
            return current[: saved.length]  # the cell has appended to it
        return current

    def _rebuild_immutable(self, cls: type, saved: Contents, current: Any) -> Any:
        """Return a tuple or a bound method with the saved parts: `current`, if it has just those."""
        is_same_class = type(current) is cls
        current_parts = _by_key(read_any(current).items) if is_same_class else {}
        parts = list(self._resolve_all(_by_key(saved.items), current_parts).values())

        is_same_shape = is_same_class and len(current_parts) == len(parts)
        if is_same_shape and all(map(operator.is_, current_parts.values(), parts)):
            return current
        if cls is types.MethodType:
            function, owner = parts
            return cls(function, owner) if callable(function) else function  # or else it is Missing
        if contents.native_base(cls) is tuple:
            return tuple.__new__(cls, parts)
        return cls(parts)

    def _find_array(self, saved: SavedObject, cls: type, current: Any) -> Any:
        """Return the array or tensor that stands in the saved one's place, if it can pass for it."""
        layout = saved.layout
        if not _can_stand_in(saved, cls, current):
            if layout and cls is torch.nn.Parameter:
                return LostParameter(layout)
            return _NOTHING

        device = layout.device if layout else None
        if device is None or current.device == device:
            return current
        if self._to_host or device.type != "cpu":
            self.result.devices[id(current)] = device
            self.result.alive.append(current)
        return current

    def finish(self) -> None:
        """Resolve the contents of all that was found, and then fill the rebuilt objects."""
        while self._pending:
            pending = self._pending.popleft()
            earlier = self._resolve_contents(pending)
            if pending.is_rebuilt:
                self._rebuilt.append((pending.target, earlier))
            else:
                self.result.contents[id(pending.target)] = earlier
                self.result.alive.append(pending.target)

        # An optimizer keeps its current state, except for the weights that go back to another device.
        moved = self.result.devices
        for attributes, state in self._optimizers:
            staying = {weight: moments for weight, moments in state.items() if id(weight) not in moved}
            attributes["state"] = defaultdict(dict, staying)

        for target, earlier in self._rebuilt:
            contents.fill(target, earlier)

    def _resolve_contents(self, pending: _PendingContents) -> Contents:
        saved, target, current, _ = pending
        assert saved.contents
        cls = type(target)
        present = read_any(current) if type(current) is cls else Contents(object, {})

        attributes = self._resolve_all(saved.contents.attributes, present.attributes)
        items = saved.contents.items
        if items is not None:
            resolved = self._resolve_all(_by_key(items), _by_key(present.items))
            items = resolved if isinstance(items, dict) else list(resolved.values())

        if issubclass(cls, torch.optim.Optimizer) and "param_groups" in attributes:
            state = present.attributes.get("state", {}) if target is current else {}
            self._optimizers.append((attributes, state))
        return Contents(self.resolve(saved.cls, cls), attributes, items)

    def _resolve_all(self, saved: dict[Any, Any], current: dict[Any, Any]) -> dict[Any, Any]:
        return {key: self.resolve(entry, current.get(key, _NOTHING)) for key, entry in saved.items()}


def _by_key(items: dict[Any, Any] | list[Any] | None) -> dict[Any, Any]:
    """Return a mapping's items as they are, and a sequence's by position."""
    if isinstance(items, dict):
        return items
    return dict(enumerate(items or ()))


def _can_stand_in(saved: SavedObject, cls: type, current: Any) -> bool:
    """Whether `current` is the saved array or tensor, or another of its kind and shape."""
    family = np.ndarray if issubclass(cls, np.ndarray) else torch.Tensor
    if not issubclass(type(current), family):
        return False
    if saved.layout is None or id(current) == saved.address:
        return True
    return bool(current.shape == saved.layout.shape)


def _has_saved_values(saved: SavedObject, current: Any) -> bool:
    """Whether a small array or tensor is unchanged. It is then copied itself, with what shares its memory."""
    earlier: Any = saved.copy
    if saved.layout is None or id(current) != saved.address or type(current) is not type(earlier):
        return False
    if isinstance(current, np.ndarray):
        return bool(current.shape == earlier.shape and current.tobytes() == earlier.tobytes())
    is_comparable = current.is_cpu and current.dtype == earlier.dtype and not current.requires_grad
    return bool(is_comparable and torch.equal(current, earlier))
