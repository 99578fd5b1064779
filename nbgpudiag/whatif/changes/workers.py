"""Changes to a DataLoader's workers: their number, how far they prefetch, and whether they persist."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset

from nbgpudiag.diagnose.limits import cores_in_words
from nbgpudiag.diagnose.sizing import most_workers
from nbgpudiag.frameworks.framework import Arguments
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Loader, Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.units import counted, size
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.sandbox.effects.scope import refuse
from nbgpudiag.whatif.changes.base import (
    Button,
    Changes,
    LoaderArgument,
    LoaderCount,
    SearchState,
    Setup,
    Switch,
)
from nbgpudiag.whatif.changes.local_data import LocalData
from nbgpudiag.whatif.loader_overrides import DEFAULT_PREFETCH
from nbgpudiag.whatif.obstacles import UNSHARDED, Blocked
from nbgpudiag.whatif.prediction import is_worthwhile, predict_step
from nbgpudiag.whatif.source_edit import Sources
from nbgpudiag.whatif.step_model import StepModel

MOST_WORKER_COUNTS = 5  # that Tune tries, so that time is left for the other changes

_WAITS_FOR_BATCHES = (
    FindingKind.SLOW_LOADING,
    FindingKind.SLOW_STORAGE,
    FindingKind.LOADER_OVERHEAD,
    FindingKind.CPU_LIMIT,
)


class NumWorkers(LoaderCount):
    key = "num_workers"
    noun = "workers"
    least = 0

    def blocked_by(self, value: int, workers_now: int) -> set[Blocked]:
        kinds = set()
        if value and not workers_now:
            kinds.add(Blocked.WORKERS)
        if value != workers_now and max(value, workers_now) > 1:
            kinds.add(Blocked.SEVERAL_WORKERS)
        return kinds

    def predict(self, value: int, step: StepModel, record: Record) -> StepModel:
        return replace(step, workers=value)

    def offer(self, report: Report) -> Button:
        now = self.current(report.record) or 0
        if now and gains_without_workers(report.record):
            restarts = (FindingKind.WORKER_RESTARTS,)
            return Button("No workers", 0, position=10, answers=_WAITS_FOR_BATCHES + restarts, unadvised=restarts)
        most = most_workers(report.record)
        useless = None
        if most <= now:
            cores = cores_in_words(report.record.machine)
            useless = f"The loader has {counted(now, 'worker')}, all that fit on {cores}. Ask for more cores."
        return Button(
            "More workers",
            max(most, now + 1),
            position=10,
            answers=_WAITS_FOR_BATCHES,
            unadvised=(FindingKind.LOADER_OVERHEAD,),
            useless=useless,
        )

    def candidates(self, search: SearchState) -> list[int]:
        record = search.record
        if main_loader(record) is None:
            return []
        most = most_workers(record, local=bool(search.best.get(LocalData.key)))
        one_per_core = min(most, math.ceil(record.machine.cores or 1))
        powers_of_two = [2**n for n in range(most.bit_length()) if 2**n < most]

        def gain(count: int) -> float:
            return search.predict({**search.best, self.key: count}) or 0.0

        counts = sorted({0, 1, most, one_per_core, *powers_of_two})
        return sorted(counts, key=gain, reverse=True)[:MOST_WORKER_COUNTS]

    def adjust_candidate(self, candidate: Changes, search: SearchState) -> Changes:
        if not candidate[self.key]:
            return {key: value for key, value in candidate.items() if key not in _NEED_WORKERS}
        if search.whole_passes:  # restarting the workers for each short epoch would hide what they gain
            return {**candidate, PersistentWorkers.key: True}
        return candidate

    def apply(self, value: int, setup: Setup) -> None:
        super().apply(value, setup)
        setup.loaders.on_start.append(_refuse_repeated_items)

    def loader_arguments(self, value: int, sources: Sources) -> Arguments:
        arguments = super().loader_arguments(value, sources)
        if not value:  # DataLoader rejects these without workers
            arguments.update(dict.fromkeys(_NEED_WORKERS))
        return arguments


class PrefetchFactor(LoaderCount):
    key = "prefetch_factor"
    noun = "prefetch"
    least = 1
    needs_epoch_end = True

    def blocked_by(self, value: int, workers_now: int) -> set[Blocked]:
        return {Blocked.WORKER_SETTINGS}

    def obstacle(self, value: int, record: Record, changes: Changes) -> str | None:
        return _lacks_workers(self.key, record, changes)

    def offer(self, report: Report) -> Button | None:
        if not _workers(report.record, {}):
            return None
        return Button("More prefetching", self._doubled(report.record), position=60)

    def candidates(self, search: SearchState) -> list[int]:
        return [self._doubled(search.record)] if _workers(search.record, search.best) else []

    def _doubled(self, record: Record) -> int:
        return 2 * (self.current(record) or DEFAULT_PREFETCH)


class PersistentWorkers(Switch, LoaderArgument):
    key = "persistent_workers"
    noun = "persistent workers"
    needs_epoch_end = True

    def blocked_by(self, value: bool, workers_now: int) -> set[Blocked]:
        return {Blocked.WORKER_SETTINGS} if value else set()

    def obstacle(self, value: bool, record: Record, changes: Changes) -> str | None:
        return _lacks_workers(self.key, record, changes) if value else None

    def predict(self, value: bool, step: StepModel, record: Record) -> StepModel:
        return step if _is_made_anew(record) else replace(step, persistent=value)

    def offer(self, report: Report) -> Button | None:
        if not _workers(report.record, {}) or self.current(report.record):
            return None
        useless = None
        if _is_made_anew(report.record):
            useless = "The loop makes a new DataLoader for each epoch. Make it once, outside the loop."
        return Button("Persistent workers", True, position=50, answers=(FindingKind.WORKER_RESTARTS,), useless=useless)

    def candidates(self, search: SearchState) -> list[bool]:
        loader = main_loader(search.record)
        if loader and loader.passes > 1 and _workers(search.record, search.best):
            return [True]
        return []


_NEED_WORKERS = (PersistentWorkers.key, PrefetchFactor.key)


def gains_without_workers(record: Record) -> bool:
    return is_worthwhile(predict_step(record, lambda step: replace(step, workers=0)))


def _workers(record: Record, changes: Changes) -> int:
    """Return how many workers the training loader has with these changes."""
    loader = main_loader(record)
    return int(changes.get(NumWorkers.key, loader.num_workers)) if loader else 0


def _is_made_anew(record: Record) -> bool:
    """Whether most passes over the training data use a new DataLoader, which can keep no workers."""
    loader = main_loader(record)
    if loader is None or loader.objects is None:
        return False
    return loader.objects > max(1, loader.passes / 2)


def _lacks_workers(key: str, record: Record, changes: Changes) -> str | None:
    if _workers(record, changes):
        return None
    return f"`{key}` needs workers, and the loader has none. Combine it with num_workers."


def shared_memory_obstacle(record: Record, loader: Loader, changes: Changes, growth: float) -> str | None:
    """Refuse changes that queue more data than the run did, and more than /dev/shm holds.

    `growth` is how many times larger a batch gets.
    """
    prefetch_now = loader.prefetch_factor or DEFAULT_PREFETCH
    queued = _workers(record, changes) * changes.get(PrefetchFactor.key, prefetch_now)
    if growth * queued <= loader.num_workers * prefetch_now:
        return None
    needed_bytes = math.ceil((queued + 1) * growth * (loader.batch_bytes or 0))  # the loop holds one more
    free_bytes = record.machine.shm_free_bytes
    if free_bytes is None or needed_bytes <= free_bytes:
        return None
    return (
        f"The workers' batches would need {size(needed_bytes)} of /dev/shm, and {size(free_bytes)} is free. Use fewer "
        "workers or a smaller batch, or ask for a larger /dev/shm (Docker's --shm-size)."
    )


def weak_fetcher(iterator: Any) -> Callable[[], Any]:
    """Return the iterator's `_next_data` without holding the iterator, which must end when the loop drops it."""
    reference = weakref.WeakMethod(iterator._next_data)

    def fetch() -> Any:
        method = reference()
        if method is None:
            raise StopIteration
        return method()

    return fetch


def _refuse_repeated_items(loader: Any, iterator: Any) -> None:
    """Refuse the rerun if a stream's first two batches, which come from different workers, are the same."""
    if loader.num_workers < 2 or not isinstance(loader.dataset, IterableDataset):
        return
    fetch = weak_fetcher(iterator)
    first_two: list[list[torch.Tensor]] = []

    def next_data() -> Any:
        batch = fetch()
        if len(first_two) < 2:
            first_two.append([leaf.clone() for leaf in tree_leaves(batch) if type(leaf) is torch.Tensor])
            if len(first_two) == 2 and _is_repeat(first_two[0], first_two[1]):
                refuse(UNSHARDED)
        return batch

    iterator._next_data = next_data


def _is_repeat(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    """Whether two batches are equal. Constant ones do not count, as synthetic data is often all zeros."""
    varied = any(tensor.numel() and (tensor != tensor.flatten()[0]).any() for tensor in first)
    return varied and all(map(torch.equal, first, second))
