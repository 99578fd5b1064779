"""How each tensor of a step came about, told from operations alone, since reading a GPU's values would wait for it.

A tensor's recipe is a hash of the operations that made it, with their arguments. A batch's tensors have the same
recipe in every step. Any tensor of unknown or random origin has a recipe of its own, which lasts until it is changed
in place. So a recipe recurs from step to step only if the tensor follows from the batch and from constants.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from nbgpudiag.measure.data import batches
from nbgpudiag.measure.frozen import tables, weights
from nbgpudiag.runtime import passive

_RANDOM = re.compile(r"rand|bernoulli|dropout|multinomial|poisson|gumbel|rrelu|dirichlet|gamma|^(normal|uniform)_?$")
_ACROSS_SAMPLES = frozenset({"roll"})  # how mixup pairs a batch's samples without a random number
_RESHAPING = frozenset({"view", "reshape", "expand", "unflatten"})  # their arguments follow the batch's size
_METADATA = frozenset({"__get__", "size", "dim", "numel", "__len__", "stride", "is_floating_point", "is_contiguous"})
_PLAIN_VALUES = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
MOST_DECIDING_NUMBERS = 4  # a draw of so few is for Python to read: whether to flip, or where to crop
LEAST_SIZE = 5  # a smaller number that equals one of the batch's sizes is more likely a dimension's index


class Batch(NamedTuple):
    """One fetch, or one choice of rows. `source` stands for its data set."""

    number: int
    source: int
    samples: int


@dataclass(eq=False)
class Result:
    """What one call of a frozen module returned, and who read it."""

    # The bytes that each reader was given, by the tensor's recipe. None stands for all but frozen modules.
    readers: dict[Result | None, dict[int, int]] = field(default_factory=dict)
    feeds_trained: bool = False  # a module that trains was given it, or something made of it


class Origin(NamedTuple):
    """How one tensor came about."""

    recipe: int
    batch: Batch | None = None  # None for a constant
    leaves: frozenset[int] = frozenset()  # that it depends on: positions in the batch, or keys of `Origins.tables`
    results: frozenset[Result] = frozenset()  # the nearest on its way from the batch


class Origins:
    """The origins of the tensors that are alive. Call its methods with torch function handling off."""

    def __init__(self, trained: weights.TrainedWeights, on_batch: Callable[[], None], *, has_loader: bool) -> None:
        """Without a loader, rows that are taken from a constant tensor count as a batch."""
        self.tables: dict[int, tables.Table] = {}
        self.written: set[int] = set()  # the ids of parameters that may have been changed without a new version
        self.decisions = 0  # draws of a few random numbers
        self._trained = trained
        self._on_batch = on_batch
        self._has_loader = has_loader
        self._selections: dict[Hashable, Batch] = {}  # of the step under way
        self._known: Any = WeakIdKeyDictionary()  # each tensor's origin, and its version at the time
        self._serial = itertools.count()
        self._sizes: set[int] = set()  # of the batches' tensors, which differ with padding and in a last batch

    def clear(self) -> None:
        self._known.clear()

    def end_step(self) -> None:
        self._selections.clear()

    def add_batch(self, values: object, source: int) -> None:
        batch = self._new_batch(values, source)
        for position, tensor in enumerate(batches.tensors(values)):
            self._add_leaf(tensor, batch, position)

    def of_call(self, name: object, inputs: object) -> Origin:
        """The origin of what a deterministic function makes of `inputs`."""
        values = list(batches.leaves(inputs))
        origins = [self._of(value) for value in values if passive.is_a(value, torch.Tensor)]
        used = {origin.batch for origin in origins if origin.batch}
        others = [] if name in _RESHAPING else [value for value in values if not passive.is_a(value, torch.Tensor)]
        recipe = hash((name, *(origin.recipe for origin in origins), *map(self._describe, others)))
        return Origin(
            recipe=recipe if len(used) <= 1 else self._unique(),
            batch=max(used, default=None),
            leaves=frozenset().union(*(origin.leaves for origin in origins)),
            results=frozenset().union(*(origin.results for origin in origins)),
        )

    def add_outputs(self, outputs: object, origin: Origin) -> None:
        for position, tensor in enumerate(batches.tensors(outputs)):
            self._set(tensor, origin._replace(recipe=hash((origin.recipe, position))))

    def add_operation(self, func: Any, inputs: Any, origin: Origin, outputs: object) -> None:
        """Take in an operation that has run. `origin` is what `of_call` gave for its inputs beforehand."""
        name = name_of(func)
        tensors = list(batches.tensors(outputs))
        self._note_writes(func, name, inputs)
        if not tensors:
            if name not in _METADATA:
                self.note_reading(inputs, None)
        elif not self._has_loader and (selection := self._selection(name, inputs[0], outputs)) is not None:
            self._add_rows(inputs[0][0], selection, tensors[0])
        elif _RANDOM.search(name):
            if torch.Tensor.numel(tensors[0]) <= MOST_DECIDING_NUMBERS:
                self.decisions += 1
            self.note_reading(inputs, None)
        elif name in _ACROSS_SAMPLES or any(_leaves_the_frozen_work(tensor, origin) for tensor in tensors):
            self.note_reading(inputs, None)
        elif not self._is_unchanged(tensors[0]):  # or else it returned its input, as `to` may
            self.add_outputs(tensors, origin)

    def note_reading(self, inputs: object, reader: Result | None) -> None:
        for tensor in batches.tensors(inputs):
            if known := self._known.get(tensor):
                _add_reader(known[0], tensor, reader)

    def _new_batch(self, values: object, source: int) -> Batch:
        self._on_batch()
        return Batch(next(self._serial), source, max(1, batches.sample_count(values)))

    def _add_leaf(self, tensor: torch.Tensor, batch: Batch, leaf: int) -> None:
        self._set(tensor, Origin(hash(("batch", batch.source, leaf)), batch, frozenset({leaf})))
        self._sizes.update(size for size in batches.shape_of(tensor) or () if size >= LEAST_SIZE)

    def _selection(self, name: str, args: tuple[Any, ...], result: object) -> Hashable | None:
        selection = tables.selection(name, args, result)
        return None if selection is None or self._of(args[0]).batch else selection

    def _add_rows(self, table: torch.Tensor, selection: Hashable, rows: torch.Tensor) -> None:
        if selection not in self._selections:
            self._selections[selection] = self._new_batch(rows, source=0)
        leaf = self._of(table).recipe
        self.tables[leaf] = tables.Table.of(table)
        self._add_leaf(rows, self._selections[selection], leaf)

    def _of(self, tensor: torch.Tensor) -> Origin:
        if tensor in self._trained:
            return Origin(self._unique())
        if not self._is_unchanged(tensor):
            self.note_reading(tensor, None)
            self._set(tensor, Origin(self._unique()))
        origin: Origin = self._known[tensor][0]
        return origin

    def _is_unchanged(self, tensor: torch.Tensor) -> bool:
        known = self._known.get(tensor)
        return known is not None and known[1] == weights.version(tensor)

    def _set(self, tensor: torch.Tensor, origin: Origin) -> None:
        self._known[tensor] = (origin, weights.version(tensor))

    def _unique(self) -> int:
        return hash(("unique", next(self._serial)))

    def _describe(self, value: object) -> object:
        """What stands for an argument in a recipe."""
        if type(value) is slice:
            return tuple(map(self._describe, (value.start, value.stop, value.step)))
        if type(value) is int and value in self._sizes:
            return "size"
        if type(value) in _PLAIN_VALUES:
            return repr(value)
        return self._unique()

    def _note_writes(self, func: Any, name: str, inputs: Any) -> None:
        """Writing through `data` leaves a parameter's version as it is, and so does a fused optimizer."""
        uses_data = name in ("__get__", "__set__") and getattr(func.__self__, "__name__", "") == "data"
        is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        if uses_data or is_in_place:
            args, _ = inputs
            self.written.update(id(tensor) for tensor in _targets(args) if type(tensor) is torch.nn.Parameter)


def name_of(func: Any) -> str:
    return str(getattr(func, "__name__", ""))


def _targets(args: tuple[Any, ...]) -> Iterable[Any]:
    """What an in-place operation writes to: its first argument, which may be a long list."""
    return args[0] if args and type(args[0]) in (list, tuple) else args[:1]


def _leaves_the_frozen_work(tensor: torch.Tensor, origin: Origin) -> bool:
    """Whether a result belongs to training, or sums up a whole batch."""
    is_summary = origin.batch is not None and batches.shape_of(tensor) == ()
    return is_summary or bool(passive.attribute(tensor, "requires_grad"))


def _add_reader(origin: Origin, tensor: torch.Tensor, reader: Result | None) -> None:
    for result in origin.results:
        result.readers.setdefault(reader, {})[origin.recipe] = batches.size_bytes(tensor)
