"""Changing the DataLoaders that feed a rerun's training.

A loader is changed in place, so subclasses, samplers and collate functions stay as they are.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from nbgpudiag.measure.data.datasets import core_dataset
from nbgpudiag.measure.data.lengths import length_of
from nbgpudiag.measure.data.loader_internals import BASE_ITERATOR
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Location, Record
from nbgpudiag.runtime.passive import attribute
from nbgpudiag.runtime.patches import Patches
from nbgpudiag.runtime.user_code import locate
from nbgpudiag.sandbox.effects.scope import refuse
from nbgpudiag.whatif import fastai_loaders

# Called as `replace(owner, name, instead)`: patches a function for the rerun's threads, until the rerun ends.
Replace = Callable[[Any, str, Callable[..., Any]], None]

DEFAULT_PREFETCH = 2  # DataLoader's own
ENOUGH_BATCHES = 24  # for warm-up and timing; a pass that a larger batch has cut below this is repeated
MOST_DRAWN = 10_000  # batches of indices remembered, which bounds their memory
MOST_POSTPONED = 100_000  # batches put off by a sampler of unknown length, which may never end
MOST_SEEN_SHARE = 0.1  # of an unread batch's rows; a shuffled batch is rarely free of rows that were read
PASS_PER_BACKLOG = 5  # prefetched batches are dropped only from a pass this many times longer, so that enough remain
READY_S = 0.002  # a batch that was prefetched arrives within this time,
READY_SHARE = 0.25  # or within this share of a step


@dataclass
class RowsRead:
    """Which rows one experiment's reruns have read, where a cache would make reading them again too fast."""

    skip: int = 0  # rows at the sampler's start that the profiled run read
    seen: set[Any] = field(default_factory=set)
    ran_out: bool = False


class Loaders:
    """The DataLoaders of one rerun. Those that evaluate keep their settings, as if the user had changed one line.

    First the changes say what to alter, through `override` and the first group of attributes. Then `install` alters
    the training loaders that exist, and those that the cell makes later. With no record, none is altered.
    """

    def __init__(self, record: Record | None, whole_passes: bool = False) -> None:
        self.obstacle: Callable[[Any], str | None] | None = None  # why a loader cannot take the changes
        self.edits: list[Callable[[Any], None]] = []  # called with each training loader
        self.on_start: list[Callable[[Any, Any], None]] = []  # called with it and each of its new iterators
        self.repeat_short_passes = False
        self.repeat_after: int | None = None  # so many batches of indices are drawn, and then those again and again

        self.rows_read: RowsRead | None = None  # if set, rows that no rerun has read come first
        self.replay: list[Any] = []  # if not empty, only these batches of indices are drawn

        self.drawn: list[Any] = []  # the batches of indices that were drawn
        self.has_dropped = False  # some prefetched batches were thrown away
        self.passes = 0  # started by any loader
        self.fed_by: Any = None  # the loader that training reads
        self.fed_id: int | None = None  # its id, once `let_go` has dropped it
        self.made_at: Location | None = None  # likewise the line that made it, if the cell did

        self._record = record
        self._main = main_loader(record) if record else None
        self._whole_passes = whole_passes
        self._overrides: dict[str, Any] = {}
        self._installed = False
        self._starting: set[int] = set()  # ids of the loaders that are making an iterator
        # Each training loader, with the reason why it cannot take the changes, if there is one.
        self._targets: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        self._made_at: weakref.WeakKeyDictionary[Any, Location | None] = weakref.WeakKeyDictionary()
        self._iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self._feeding: weakref.ref[Any] | None = None  # the latest iterator of `fed_by`

    def override(self, name: str, value: Any) -> None:
        """Give the training loaders another value for one of DataLoader's arguments."""
        if self._installed:
            raise RuntimeError("Changes must be applied before the loaders are installed.")
        self._overrides[name] = value

    def install(self, replace: Replace, patches: Patches, existing: Iterable[Any]) -> None:
        """Alter the `existing` loaders, and hook DataLoader until the caller undoes `replace` and `patches`."""
        self._installed = True
        index_sampler = vars(DataLoader)["_index_sampler"].fget
        reset = BASE_ITERATOR._reset

        def ordered_sampler(loader: Any) -> Any:
            return self._ordered(loader, index_sampler(loader))

        def restart(iterator: Any, loader: Any, first_iter: bool = False) -> None:
            if not first_iter:  # persistent workers begin another pass
                self.passes += 1
            reset(iterator, loader, first_iter)

        def init_subclass(cls: type[DataLoader[Any]], /, **kwargs: Any) -> None:
            super(DataLoader, cls).__init_subclass__(**kwargs)
            self._hook(cls, replace)

        patches.set(DataLoader, "_index_sampler", property(ordered_sampler))
        patches.set(DataLoader, "__init_subclass__", classmethod(init_subclass))
        replace(BASE_ITERATOR, "_reset", restart)
        for cls in _with_subclasses(DataLoader):
            self._hook(cls, replace)
        fastai_loaders.install(replace, patches)
        for loader in existing:
            if "dataset" in vars(loader):  # a wrapper, such as Accelerate's, has none of its own
                _forget_iterator(loader)
                self._alter(loader)

    def _hook(self, cls: Any, replace: Replace) -> None:
        """Hook a class that makes its own iterators: torchdata's StatefulDataLoader calls none of DataLoader's code."""
        if "_get_iterator" not in vars(cls):
            return
        original_init = cls.__init__
        original_get_iterator = cls._get_iterator

        def init(loader: Any, *args: Any, **kwargs: Any) -> None:
            original_init(loader, *args, **kwargs)
            if loader not in self._made_at:  # a base class's hook may have run already
                self._made_at[loader] = locate(sys._getframe(1))
                self._alter(loader)

        def get_iterator(loader: Any) -> Any:
            if id(loader) in self._starting:  # a subclass calls its base's method
                return original_get_iterator(loader)
            self._starting.add(id(loader))
            try:
                return self._start(loader, original_get_iterator)
            finally:
                self._starting.discard(id(loader))

        replace(cls, "__init__", init)
        replace(cls, "_get_iterator", get_iterator)

    def _is_target(self, loader: Any) -> bool:
        """Whether a loader is to be altered: it is, unless the record shows that such loaders only evaluated."""
        if self._record is None or self._main is None:
            return False
        if not self._main.training:
            return True
        dataset = type(core_dataset(loader.dataset)).__name__
        batch_size, length = batching_of(loader)
        alike = [
            one
            for one in self._record.loaders
            # The record lacks a length that only the user's own code could have given.
            if one.dataset == dataset and one.batch_size == batch_size and one.length in (length, None)
        ]
        return not alike or any(one.training for one in alike)

    def _alter(self, loader: Any) -> None:
        if not self._is_target(loader):
            return
        reason = self.obstacle(loader) if self.obstacle else None
        self._targets[loader] = reason
        if reason:  # it is refused only if the cell reads it
            return
        attributes = vars(loader)  # DataLoader forbids setting some of these once it has been made
        attributes.update(self._overrides)
        if loader.num_workers:
            attributes["prefetch_factor"] = loader.prefetch_factor or DEFAULT_PREFETCH
        else:
            attributes.update(persistent_workers=False, prefetch_factor=None, timeout=0)
        for edit in self.edits:
            edit(loader)

    def _ordered(self, loader: Any, sampler: Any) -> Any:
        """Return the sampler from which the loader draws in this rerun."""
        if loader not in self._targets or isinstance(loader.dataset, IterableDataset):
            return sampler
        if self.repeat_short_passes and not self._whole_passes and self._main:
            wanted = min(ENOUGH_BATCHES, self._main.length or 0)
            if 0 < (length_of(sampler) or 0) < wanted:
                return _ReorderedSampler(sampler, self, repeat_to=wanted)
        return _ReorderedSampler(sampler, self, repeat_to=0)

    def _start(self, loader: Any, get_iterator: Callable[[Any], Any]) -> Any:
        if reason := self._targets.get(loader):
            refuse(reason)
        iterator = get_iterator(loader)
        self._iterators.add(iterator)
        self.passes += 1
        if loader in self._targets:
            self.fed_by = loader
            if self.rows_read and fastai_loaders.is_twin(loader):  # its rows cannot be put in another order
                self.rows_read.ran_out = True
            self._feeding = weakref.ref(iterator)
            for hook in self.on_start:
                hook(loader, iterator)
        return iterator

    @property
    def workers(self) -> int:
        """How many workers feed training."""
        return int(self.fed_by.num_workers) if self.fed_by is not None else 0

    def drop_backlog(self, step_s: float) -> None:
        """Throw away what the workers prefetched during warm-up, which would flatter a short run."""
        iterator = self._feeding() if self._feeding else None
        if iterator is None or not self.workers:
            return
        backlog = self.workers * self.fed_by.prefetch_factor
        length = length_of(self.fed_by)
        if length and length < PASS_PER_BACKLOG * backlog:
            return
        self.has_dropped = True
        with suppress(StopIteration):
            for _ in range(backlog):
                began_s = perf_counter()
                iterator._next_data()
                if perf_counter() - began_s > max(READY_S, READY_SHARE * step_s):
                    break

    def time_turnover(self) -> float:
        """Return the seconds from one epoch's end to the next one's first batch, with any restart of the workers.

        Call it after the cell has ended, if `workers` is not 0. The loader is of no further use afterwards.
        """
        loader = self.fed_by
        self.on_start = []
        self.repeat_short_passes = False
        self.stop_workers()
        _forget_iterator(loader)
        self.replay = self.drawn[:1]
        if self.replay:  # a pass of one batch, so that no prefetched ones must be waited for
            vars(loader)["batch_sampler" if loader._auto_collation else "sampler"] = self.replay
        if loader.persistent_workers:
            _fetch_one_batch(loader)  # their first start is no part of a turnover
        began_s = perf_counter()
        _fetch_one_batch(loader)
        return perf_counter() - began_s

    def stop_workers(self) -> None:
        """End the workers of every iterator that the rerun has made."""
        for iterator in list(self._iterators):
            if hasattr(iterator, "_workers") and not getattr(iterator, "_shutdown", True):
                with suppress(RuntimeError):  # a worker that has died
                    iterator._shutdown_workers()

    def let_go(self) -> None:
        """Drop the training loader, and keep `fed_id` and `made_at` of it."""
        if self.fed_by is not None:
            self.made_at = self._made_at.get(self.fed_by)
            self.fed_id = id(self.fed_by)
            self.fed_by = None


class SamplerWrapper:
    """Stands in for a loader's sampler of batches, and has its attributes."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        if batch_size := attribute(sampler, "batch_size"):  # the recorder reads only stored attributes
            self.batch_size = batch_size

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)


class _ReorderedSampler(SamplerWrapper):
    """A loader's stream of indices, changed only in which rows come when.

    If `repeat_to` is not 0, its full batches are repeated until a pass has that many.
    """

    def __init__(self, sampler: Any, loaders: Loaders, repeat_to: int) -> None:
        super().__init__(sampler)
        self._loaders = loaders
        self._repeat_to = repeat_to

    def __len__(self) -> int:
        return max(len(self._sampler), self._repeat_to)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._sampler)
        if self._loaders.replay:
            return itertools.islice(itertools.cycle(self._loaders.replay), length_of(self))
        if self._repeat_to and (short_pass := list(batches)):
            full = [batch for batch in short_pass if len(batch) == len(short_pass[0])]
            batches = itertools.islice(itertools.cycle(full), len(self))
        if self._loaders.rows_read:
            batches = self._unread_first(batches, self._loaders.rows_read)
        return self._remembered(batches)

    def _remembered(self, batches: Iterable[Any]) -> Iterator[Any]:
        drawn = self._loaders.drawn
        distinct = self._loaders.repeat_after
        for batch in batches:
            if distinct and len(drawn) >= distinct:
                batch = drawn[len(drawn) % distinct]
            if len(drawn) < MOST_DRAWN:
                drawn.append(batch)
            yield batch

    def _unread_first(self, batches: Iterator[Any], rows_read: RowsRead) -> Iterator[Any]:
        postponed = []
        most_postponed = length_of(self) or MOST_POSTPONED
        for batch in batches:
            rows = _rows(batch)
            if rows_read.skip > 0:
                rows_read.skip -= len(rows)
                rows_read.seen.update(rows)
            seen = [row for row in rows if row in rows_read.seen]
            if len(seen) <= MOST_SEEN_SHARE * len(rows):
                rows_read.seen.update(rows)
                yield batch
            else:
                postponed.append(batch)
                if len(postponed) >= most_postponed:
                    break
        rows_read.ran_out = True
        yield from postponed
        yield from batches


def batching_of(loader: Any) -> tuple[int | None, int | None]:
    """Return a loader's batch size and its number of batches. Each is None if it is unknown."""
    sampler = loader._index_sampler
    batch_size = attribute(sampler, "batch_size") if loader._auto_collation else None
    length = None if isinstance(loader.dataset, IterableDataset) else length_of(sampler)
    return batch_size, length


def _rows(batch: Any) -> list[int | str]:
    """Return a batch's indices in a form that can be hashed."""
    rows = batch if isinstance(batch, list | tuple) else [batch]
    return [row if isinstance(row, int | str) else repr(row) for row in rows]


def _with_subclasses(cls: type[object]) -> list[type[object]]:
    found = [cls]
    for subclass in cls.__subclasses__():
        found += _with_subclasses(subclass)
    return list(dict.fromkeys(found))


def _forget_iterator(loader: Any) -> None:
    """Make the loader's next pass start new workers. Persistent ones hold the old settings and their own state."""
    attributes = vars(loader)
    attributes["_iterator"] = None
    if "_initial_iter_for_state_dict" in attributes:  # StatefulDataLoader would reuse the iterator
        attributes["_initial_iter_for_state_dict"] = False


def _fetch_one_batch(loader: Any) -> None:
    iterator: Any = DataLoader.__iter__(loader)
    next(iterator, None)
    if not loader.persistent_workers:
        iterator._shutdown_workers()
