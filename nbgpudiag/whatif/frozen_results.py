"""Keeping the results of frozen modules in a rerun, sample by sample, and skipping the modules when they are known."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from nbgpudiag.measure.data import loader_internals
from nbgpudiag.measure.frozen.calls import ModuleName, ModuleNames
from nbgpudiag.measure.frozen.repeats import DrawnRows, Rows
from nbgpudiag.record.frozen import FrozenPart, FrozenWork
from nbgpudiag.sandbox.effects.scope import refuse
from nbgpudiag.whatif.loader_overrides import Replace

OTHER_SHAPES = (
    "The frozen layers' results differ in shape from batch to batch, so they cannot be kept in one table. "
    "Keep them by hand, and try that with edit={...}."
)


class _Store:
    """The results of one call of a step, for inputs of one shape. Unless `keeps_values`, it keeps their shapes."""

    def __init__(self, keeps_values: bool, on_host: bool) -> None:
        self._keeps_values = keeps_values
        self._on_host = on_host
        self._slots: dict[Hashable, int] = {}  # each sample's row in the tables
        self._length = 0
        self._tables: dict[int, torch.Tensor] = {}  # by the position among the result's leaves
        self._devices: dict[int, torch.device] = {}
        self._others: list[Any] = []  # the leaves, with None for each tensor
        self._structure: Any = None

    def has(self, rows: Rows) -> bool:
        return all(map(self._slots.__contains__, rows))

    def add(self, rows: Rows, result: Any) -> None:
        leaves, self._structure = pytree.tree_flatten(result)
        tensors = {position: leaf for position, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
        if any(tensor.shape[:1] != (len(rows),) for tensor in tensors.values()):
            return
        self._others = [None if position in tensors else leaf for position, leaf in enumerate(leaves)]
        shapes = {position: table.shape[1:] for position, table in self._tables.items()}
        if shapes and shapes != {position: tensor.shape[1:] for position, tensor in tensors.items()}:
            refuse(OTHER_SHAPES)
        for position, tensor in tensors.items():
            self._devices[position] = tensor.device
            values = tensor if self._keeps_values else tensor[:0]
            values = values.cpu() if self._on_host else values
            self._tables[position] = torch.cat([self._tables.get(position, values[:0]), values])
        self._slots.update({row: self._length + index for index, row in enumerate(rows)})
        self._length += len(rows)

    def read(self, rows: Rows) -> Any:
        leaves = list(self._others)
        slots = torch.tensor([self._slots[row] for row in rows], device="cpu") if self._keeps_values else None
        for position, table in self._tables.items():
            device = self._devices[position]
            if slots is not None:
                leaves[position] = table[slots.to(table.device, non_blocking=True)].to(device, non_blocking=True)
            else:  # only frozen modules read it, and they are skipped too
                leaves[position] = table.new_empty((len(rows), *table.shape[1:]), device=device)
        return pytree.tree_unflatten(leaves, self._structure)


class FrozenResults:
    """Serves the calls of `work.parts` on training batches. `on_host` keeps the results off the GPU."""

    def __init__(self, work: FrozenWork, *, on_host: bool) -> None:
        self.batches_fetched = 0  # for training
        self.batches_served = 0  # of those, the ones that have reached the last part
        self.latest_was_hit = False
        self._last_part = work.parts[-1]
        self._parts = {ModuleName(part.name, part.ordinal): part for part in work.parts}
        self._on_host = on_host
        self._names = ModuleNames()
        self._drawn = DrawnRows()
        self._training: weakref.WeakSet[Any] = weakref.WeakSet()  # the iterators of the training loader
        self._is_training = False  # the latest batch came from one of them
        # For each part, the calls that are due, each with its batch and number. A framework may fetch ahead.
        self._due: dict[ModuleName, deque[tuple[Rows, int]]] = {name: deque() for name in self._parts}
        self._stores: dict[Hashable, _Store] = {}

    def install(self, replace: Replace) -> None:
        iterator_class = loader_internals.BASE_ITERATOR
        next_index = getattr(iterator_class, loader_internals.NEXT_INDEX_METHOD)
        fetch = iterator_class.__next__
        call_module: Any = torch.nn.Module._call_impl

        def draw(iterator: Any) -> Any:
            indices = next_index(iterator)
            self._drawn.add(iterator, indices)
            return indices

        def __next__(iterator: Any) -> Any:
            batch = fetch(iterator)
            self._after_fetch(iterator)
            return batch

        def _call_impl(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not self._is_training:
                return call_module(module, *args, **kwargs)
            name = self._names.of(module)
            if not self._due.get(name):
                return call_module(module, *args, **kwargs)
            rows, number = self._due[name].popleft()
            part = self._parts[name]
            store = self._store(part, number, [*args, *kwargs.values()])
            if part is self._last_part and not number:
                self.batches_served += 1
            self.latest_was_hit = store.has(rows)
            if self.latest_was_hit:
                return store.read(rows)
            result = call_module(module, *args, **kwargs)
            store.add(rows, result)
            return result

        replace(iterator_class, loader_internals.NEXT_INDEX_METHOD, draw)
        replace(iterator_class, "__next__", __next__)
        replace(torch.nn.Module, "_call_impl", _call_impl)

    def begin_pass(self, _: Any, iterator: Any) -> None:
        """Call it with each new iterator of the training loader."""
        self._training.add(iterator)

    def _after_fetch(self, iterator: Any) -> None:
        rows = self._drawn.take(iterator)
        self._is_training = iterator in self._training and rows is not None
        if rows is None or not self._is_training:
            return
        self.batches_fetched += 1
        begins_pass = loader_internals.batch_just_fetched(iterator) == 0
        for name, due in self._due.items():
            if begins_pass:  # what the last pass left was never used
                due.clear()
            due.extend((rows, number) for number in range(self._parts[name].calls))

    def _store(self, part: FrozenPart, number: int, inputs: list[Any]) -> _Store:
        """Sequences that are padded to another length give results of another shape."""
        shapes = tuple(leaf.shape[1:] for leaf in inputs if isinstance(leaf, torch.Tensor))
        key = (part.name, part.ordinal, number, shapes)
        if key not in self._stores:
            self._stores[key] = _Store(part.is_last, self._on_host)
        return self._stores[key]
