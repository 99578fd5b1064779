"""A time series of bounded size: when it is full, neighbouring items merge."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")
Key = tuple[int, Hashable]  # a slot's number, and a kind of item


class BoundedSeries(Generic[T]):
    """Items of one kind within one slot of time are merged. One thread may add; any may read."""

    def __init__(self, merge: Callable[[T, T], T], slots: int, slot_s: float) -> None:
        """`merge` takes the earlier item first. `slot_s` doubles whenever `slots` no longer cover the time."""
        self._merge = merge
        self._slots = slots
        self.slot_s = slot_s
        self._items: dict[Key, T] = {}

    def add(self, time_s: float, kind: Hashable, item: T) -> None:
        """`time_s` counts from the start of the run."""
        while time_s >= self._slots * self.slot_s:
            self._double_slots()
        slot = int(time_s / self.slot_s)
        self._put(self._items, (slot, kind), item)

    def items(self) -> tuple[T, ...]:
        """All items, in the order in which they were added."""
        return tuple(self._items.copy().values())

    def clear(self) -> None:
        self._items = {}

    def _double_slots(self) -> None:
        merged: dict[Key, T] = {}
        for (slot, kind), item in self._items.items():
            self._put(merged, (slot // 2, kind), item)
        self._items = merged
        self.slot_s *= 2

    def _put(self, items: dict[Key, T], key: Key, item: T) -> None:
        if key in items:
            item = self._merge(items[key], item)
        items[key] = item
