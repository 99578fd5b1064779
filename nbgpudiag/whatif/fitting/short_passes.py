"""Cutting a rerun's epochs short, so that it soon reaches evaluation, and giving it the longest sample."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, TensorDataset

from nbgpudiag.measure.data.batches import leaves
from nbgpudiag.measure.data.datasets import core_dataset
from nbgpudiag.record.model import Record
from nbgpudiag.whatif import fastai_loaders
from nbgpudiag.whatif.loader_overrides import Loaders, SamplerWrapper, batching_of

SCAN_S = 3.0  # for reading samples, once in a click; enough for some ten thousand tokenized texts
MOST_SCANNED = 1_000_000  # indices that are listed for that, which bounds their memory


class Longest(NamedTuple):
    """What reading the training samples showed."""

    row: int | None  # the index of the largest, or None if they have one size
    is_certain: bool  # all were read


class ShortPasses(Loaders):
    """Loaders of which only the one that trained is altered. Its passes have `batches` batches, unless that is None.

    `new_size` is the batch size that it is to get, if that is known. Without `longest`, that is looked for.
    """

    def __init__(self, record: Record, batches: int | None, new_size: int | None, longest: Longest | None) -> None:
        super().__init__(record)
        self.longest = longest
        self.rows: int | None = None  # in a whole epoch
        self._batches = batches
        self._new_size = new_size

    def _is_target(self, loader: Any) -> bool:
        """A run that ended early has not shown the loaders that evaluate, so only the one that it has shown counts."""
        main = self._main
        if main is None or type(core_dataset(loader.dataset)).__name__ != main.dataset:
            return False
        size, length = batching_of(loader)
        if size == main.batch_size:
            return main.length is None or length is None or length == main.length
        if not size or not main.batch_size or self._new_size not in (None, size):
            return False
        if length is None or main.length is None:
            return True
        # It has been resized already, by edited source or inside a wrapper, if it has as many samples.
        return bool(abs(length * size - main.length * main.batch_size) < size + main.batch_size)

    def _ordered(self, loader: Any, sampler: Any) -> Any:
        if loader not in self._targets or isinstance(loader.dataset, IterableDataset):
            return sampler
        with suppress(TypeError):
            self.rows = len(loader.sampler if loader._auto_collation else loader.dataset)
        if self._batches is None or fastai_loaders.is_twin(loader):
            return sampler
        return _ShortPass(sampler, self._batches, self, loader.dataset if loader._auto_collation else None)

    def find_longest(self, dataset: Any, batches: Iterator[Any]) -> Longest:
        """Read samples for `SCAN_S`: those that the run had drawn, from the latest back, and then the others.

        A rerun starts with the run's random state, so its first pass has the order that the run's had.
        """
        if isinstance(core_dataset(dataset), TensorDataset | torch.Tensor):
            return Longest(None, is_certain=True)
        rows = list(itertools.islice(itertools.chain.from_iterable(batches), MOST_SCANNED))
        drawn = self._main.samples if self._main else 0
        sizes = {}
        until_s = perf_counter() + SCAN_S
        with suppress(Exception):  # the loader will raise it again if it matters
            for row in itertools.chain(reversed(rows[:drawn]), reversed(rows[drawn:])):
                sizes[row] = _size_of(dataset[row])
                if perf_counter() > until_s:
                    break
        varies = len(set(sizes.values())) > 1
        return Longest(max(sizes, key=sizes.__getitem__) if varies else None, len(sizes) == len(set(rows)))


class _ShortPass(SamplerWrapper):
    """A sampler's first batches, repeated if there are too few. With a `dataset`, each holds its longest sample."""

    def __init__(self, sampler: Any, length: int, loaders: ShortPasses, dataset: Any) -> None:
        super().__init__(sampler)
        self._length = length
        self._loaders = loaders
        self._dataset = dataset

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        stream = iter(self._sampler)
        batches = list(itertools.islice(stream, self._length))
        if self._dataset is not None and all(isinstance(batch, list) and batch for batch in batches):
            loaders = self._loaders
            loaders.longest = loaders.longest or loaders.find_longest(self._dataset, itertools.chain(batches, stream))
            if batches and len(batches[-1]) < len(batches[0]):
                batches.pop()
            if loaders.longest.row is not None:
                batches = [[loaders.longest.row, *batch[1:]] for batch in batches]
        yield from itertools.islice(itertools.cycle(batches), self._length)


def _size_of(sample: Any) -> int:
    """Count a sample's numbers and characters."""
    if isinstance(sample, torch.Tensor):
        return sample.numel()
    if isinstance(sample, np.ndarray):
        return sample.size
    if isinstance(sample, str | bytes):
        return len(sample)
    if isinstance(sample, Mapping):
        return sum(map(_size_of, sample.values()))
    if isinstance(sample, list | tuple):
        is_flat = bool(sample) and isinstance(sample[0], int | float) and isinstance(sample[-1], int | float)
        return len(sample) if is_flat else sum(map(_size_of, sample))
    return sum(_size_of(leaf) if isinstance(leaf, torch.Tensor | np.ndarray) else 1 for leaf in leaves(sample))
