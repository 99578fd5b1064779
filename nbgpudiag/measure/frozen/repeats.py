"""Whether a data set gives the same sample for the same index again, told from fingerprints of tensors on the host."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from nbgpudiag.measure.data import batches, loader_internals
from nbgpudiag.measure.frozen import weights
from nbgpudiag.runtime import passive

KEPT_SAMPLES = 512  # with shuffling, enough of them come again within a sixteenth of the next epoch
SAMPLES_A_BATCH = 64  # spreads the cost, which is some tens of microseconds a sample
ENOUGH_REPEATS = 32  # an augmentation that alters one sample in ten passes so many once in a thousand runs
VALUES = 256  # of a sample, spread over all of it

Rows = tuple[Hashable, ...]
Fingerprint = tuple[int, ...] | int


class DrawnRows:
    """Keeps the indices that a sampler has given until their batch arrives."""

    def __init__(self) -> None:
        self._by_iterator: weakref.WeakKeyDictionary[Any, dict[int, Rows]] = weakref.WeakKeyDictionary()

    def add(self, iterator: Any, indices: object) -> None:
        """Keep what a sampler has given, if it is a list of plain indices. For an iterable data set it is not."""
        if type(indices) is list and all(type(row) in (int, str) or passive.is_a(row, np.integer) for row in indices):
            position = loader_internals.batch_being_drawn(iterator)
            self._by_iterator.setdefault(iterator, {})[position] = tuple(indices)

    def take(self, iterator: Any) -> Rows | None:
        """The indices of the batch that the iterator has just given, if they are known."""
        return self._by_iterator.get(iterator, {}).pop(loader_internals.batch_just_fetched(iterator), None)


class Repeats:
    """Compares the samples of one data set with what they were, for each of a batch's tensors."""

    def __init__(self) -> None:
        self.count = 0  # of samples that were compared
        self._kept: dict[Hashable, list[Fingerprint | None]] = {}
        self._varying: set[int] = set()  # positions of the tensors that differed, or could not be read

    def add(self, rows: Sequence[Hashable], batch: object, stored: Sequence[torch.Tensor]) -> None:
        """Compare a batch's samples with the earlier ones of the same `rows`, or keep them for that.

        `stored` has the tensors from which the batch's were taken unchanged, if that is known.
        """
        has_room = len(self._kept) < KEPT_SAMPLES
        wanted = [(index, row) for index, row in enumerate(rows) if has_room or row in self._kept]
        tensors = list(batches.tensors(batch)) if wanted else []
        for index, row in wanted[:SAMPLES_A_BATCH]:
            with batches.without_subclass_code():
                now: list[Fingerprint | None] = [hash((id(table), weights.version(table))) for table in stored]
                now = now or [_fingerprint(tensor, index, len(rows)) for tensor in tensors]
            before = self._kept.setdefault(row, now)
            if before is not now:
                self.count += 1
                self._varying.update(at for at, pair in enumerate(zip(before, now)) if not _match(*pair))

    def any_varies(self, positions: Iterable[int]) -> bool:
        return not self._varying.isdisjoint(positions)


def _fingerprint(tensor: torch.Tensor, index: int, samples: int) -> Fingerprint | None:
    """Hash some values of one sample, or return None if they cannot be read.

    Tokens are returned as they are, since their padding depends on the batch.
    """
    is_readable = passive.attribute(tensor, "is_cpu") and passive.attribute(tensor, "layout") is torch.strided
    if not is_readable or (batches.shape_of(tensor) or ())[:1] != (samples,):
        return None
    sample = torch.Tensor.as_subclass(tensor, torch.Tensor).detach()[index]
    if sample.dim() == 1 and not sample.is_floating_point():
        return tuple(sample[:VALUES].tolist())
    stride = (sample.numel() // VALUES) | 1  # made odd, so that it does not keep to a few columns of an image
    return hash((sample.shape, *sample.reshape(-1)[::stride].tolist()))


def _match(before: Fingerprint | None, now: Fingerprint | None) -> bool:
    if isinstance(before, tuple) and isinstance(now, tuple):
        return all(one == other for one, other in zip(before, now))
    return before is not None and before == now
