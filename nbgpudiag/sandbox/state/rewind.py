"""Works out from an initial state how the variables looked at the cell's start. The user's objects are only read."""

from __future__ import annotations

import types
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nbgpudiag.sandbox.placeholder import Missing
from nbgpudiag.sandbox.state import contents
from nbgpudiag.sandbox.state.contents import Contents
from nbgpudiag.sandbox.state.initial_state import ArrayLayout, InitialState, SavedObject, read_any
from nbgpudiag.sandbox.state.spool import Spooled

_NOTHING: Any = object()
LOST_WEIGHT_SCALE = 0.02  # the usual spread of fresh weights


@dataclass
class Rewound:
    """The variables at the start. Where one leads to a living object, the tables say how that differed, by its id."""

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
    """With `to_host`, tensors that have moved to a GPU since the start count as being on the CPU again."""
    reader = _Reader(to_host)
    for name, note in initial_state.variables.items():
        reader.result.variables[name] = reader.value(note, namespace.get(name, _NOTHING))
    for note in initial_state.modules.values():
        reader.value(note, _NOTHING)
    reader.finish()
    return reader.result


class _Reader:
    """Where an object has died and cannot be rebuilt, what now stands in its place is used."""

    def __init__(self, to_host: bool) -> None:
        self.result = Rewound()
        self._to_host = to_host
        self._found: dict[SavedObject, Any] = {}
        self._pending: deque[tuple[SavedObject, Any, Any, bool]] = deque()
        self._optimizers: list[tuple[dict[str, Any], Any]] = []
        self._rebuilt: list[tuple[Any, Contents]] = []

    def value(self, note: Any, now: Any) -> Any:
        """What `note` stands for. `now` is what stands in the same place today."""
        if type(note) is not SavedObject:
            return note
        if note not in self._found:
            found = self._find(note, now)
            if found is _NOTHING:
                return Missing(
                    f"`{note.variable}` as the cell found it, or a part of it, no longer exists: a run keeps no data "
                    "alive. Make it inside the cell, or run the cells that make it and then this one again."
                )
            self._found[note] = found
        return self._found[note]

    def _find(self, note: SavedObject, now: Any) -> Any:
        if isinstance(note.saved, Spooled):
            return note.saved.load()
        if note.saved is not None:
            return now if _has_saved_values(note, now) else note.saved
        cls = self.value(note.cls, type(now))
        if not isinstance(cls, type):
            return _NOTHING
        if issubclass(cls, torch.Tensor | np.ndarray):
            return self._numbers(note, cls, now)
        if note.contents and issubclass(cls, tuple | types.MethodType):
            return self._immutable_sequence(cls, note.contents, now)
        alive = note.find() if note.find else None
        if alive is not None:
            if note.contents:
                self._pending.append((note, alive, alive, False))
            return alive
        if note.contents and contents.is_plain(cls) and not hasattr(cls, "__del__"):
            rebuilt = contents.blank(cls, note.maxlen)
            self._pending.append((note, rebuilt, now, True))
            return rebuilt
        if type(now) is not cls:
            return _NOTHING
        if note.length is not None and isinstance(now, list) and len(now) > note.length:  # the cell has appended to it
            return now[: note.length]
        return now

    def _immutable_sequence(self, cls: type, noted: Contents, now: Any) -> Any:
        today = _by_key(read_any(now).items) if type(now) is cls else {}
        parts = [self.value(part, today.get(place, _NOTHING)) for place, part in enumerate(noted.items or ())]
        if len(today) == len(parts) and type(now) is cls and all(a is b for a, b in zip(today.values(), parts)):
            return now
        if cls is types.MethodType:
            return cls(*parts) if callable(parts[0]) else parts[0]
        return tuple.__new__(cls, parts) if contents.native_base(cls) is tuple else cls(parts)

    def _numbers(self, note: SavedObject, cls: type, now: Any) -> Any:
        layout = note.layout
        family = np.ndarray if issubclass(cls, np.ndarray) else torch.Tensor
        fits = issubclass(type(now), family) and (not layout or id(now) == note.address or now.shape == layout.shape)
        if not fits:
            return LostParameter(layout) if layout and cls is torch.nn.Parameter else _NOTHING
        has_moved = layout and layout.device and now.device != layout.device
        if layout and layout.device and has_moved and (self._to_host or layout.device.type != "cpu"):
            self.result.devices[id(now)] = layout.device
            self.result.alive.append(now)
        return now

    def finish(self) -> None:
        while self._pending:
            note, target, now, is_rebuilt = self._pending.popleft()
            found = self._contents(note, target, now)
            if is_rebuilt:
                self._rebuilt.append((target, found))
            else:
                self.result.contents[id(target)] = found
                self.result.alive.append(target)
        for attributes, state in self._optimizers:
            staying = {weight: moments for weight, moments in state.items() if id(weight) not in self.result.devices}
            attributes["state"] = defaultdict(dict, staying)
        for target, found in self._rebuilt:
            contents.fill(target, found)

    def _contents(self, note: SavedObject, target: Any, now: Any) -> Contents:
        assert note.contents
        _, attributes, items = note.contents
        today = read_any(now) if type(now) is type(target) else Contents(object, {})
        attributes = {name: self.value(one, today.attributes.get(name, _NOTHING)) for name, one in attributes.items()}
        if items is not None:
            items_today = _by_key(today.items)
            values = {key: self.value(one, items_today.get(key, _NOTHING)) for key, one in _by_key(items).items()}
            items = values if isinstance(items, dict) else list(values.values())
        if issubclass(type(target), torch.optim.Optimizer) and "param_groups" in attributes:
            self._optimizers.append((attributes, today.attributes.get("state", {}) if target is now else {}))
        return Contents(self.value(note.cls, type(target)), attributes, items)


def _by_key(items: dict[Any, Any] | list[Any] | None) -> dict[Any, Any]:
    return items if isinstance(items, dict) else dict(enumerate(items or ()))


def _has_saved_values(note: SavedObject, now: Any) -> bool:
    """Whether a small array or tensor is unchanged. It is then copied itself, with what shares its memory."""
    saved: Any = note.saved
    if note.layout is None or id(now) != note.address or type(now) is not type(saved):
        return False
    if isinstance(now, np.ndarray):
        return bool(now.shape == saved.shape and now.tobytes() == saved.tobytes())
    return bool(now.is_cpu and now.dtype == saved.dtype and not now.requires_grad and torch.equal(now, saved))
