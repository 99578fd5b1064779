"""A series over time that stays the same size: when it is full, neighbours merge."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class BoundedSeries(Generic[T]):
    """Items of one kind within one slot of time are merged. One thread adds; any may read."""

    def __init__(self, merge: Callable[[T, T], T], slots: int, slot_s: float) -> None:
        self._merge, self._slots, self._slot_s = merge, slots, slot_s
        self._items: dict[tuple[int, Hashable], T] = {}

    def add(self, time_s: float, kind: Hashable, item: T) -> None:
        while time_s >= self._slots * self._slot_s:
            coarser: dict[tuple[int, Hashable], T] = {}
            for (slot, its_kind), old in self._items.items():
                self._put(coarser, (slot // 2, its_kind), old)
            self._items, self._slot_s = coarser, 2 * self._slot_s
        self._put(self._items, (int(time_s / self._slot_s), kind), item)

    def _put(self, items: dict[tuple[int, Hashable], T], key: tuple[int, Hashable], item: T) -> None:
        items[key] = self._merge(items[key], item) if key in items else item

    def items(self) -> tuple[T, ...]:
        return tuple(self._items.copy().values())
