"""The running totals of each DataLoader, and the rule for which passes belong to the same loader."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from nbgpudiag.measure.data.batch_queue import BatchQueue
from nbgpudiag.measure.data.read_meter import ReadMeter
from nbgpudiag.measure.data.thread_time import SchedulerTime, add_thread_times, scheduled
from nbgpudiag.measure.sampling.sampler import Tally
from nbgpudiag.record.model import Loader, Location, ThreadTime

# Bounds the record's size in a program that keeps making different loaders. Any further ones are added to the last.
MAX_LOADERS = 32


class _UnseenWorker(NamedTuple):
    """A worker that started before measuring did, as it was when first noticed."""

    pid: int
    noticed_at: float
    scheduled: SchedulerTime | None


class LoaderTotals:
    """One loader's running totals, over all of its passes. `result` may be called from any thread."""

    def __init__(self, loader: Loader, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.loader = loader  # its settings
        self.passes = 0
        self.batches = 0
        self.samples = 0
        self.unused = False  # its batches do not reach the loss
        self.wait_s = 0.0
        self.thread_time: ThreadTime | None = None  # of the threads that make its batches
        self.pin_s: dict[int, float] = {}  # the CPU time of each pinning thread, by native id
        self.reads = ReadMeter()  # of the training thread; each worker has its own
        self.batch_read_bytes: int | None = None

        # The latest fetches decide how closely the next one is measured.
        self.last_wait_s = float("inf")
        self.waits_on_io = False

        # From the workers' own reports.
        self.workers_alive_s = 0.0
        self.worker_tally: Tally = {}

        self._objects = 0
        self._latest_object: weakref.ref[Any] | None = None
        self._startup_s = 0.0
        self._restart_s = 0.0
        self._later_batches = 0  # leaving out each pass's first batch
        self._later_wait_s = 0.0
        self._unseen_workers: list[_UnseenWorker] = []
        self._latest_queue: BatchQueue | None = None
        self._trained_earlier = False  # in a pass before that of `_latest_queue`

    def follow(self, queue: BatchQueue) -> None:
        """Take `queue` as that of the loader's latest iterator."""
        self._trained_earlier = self._has_trained()
        self._latest_queue = queue

    def count_object(self, reference: weakref.ref[Any] | None) -> None:
        """Count the DataLoader object that begins a pass, unless it also began the pass before."""
        if reference is None or (self._latest_object and self._latest_object() is reference()):
            return
        self._objects += 1
        self._latest_object = reference

    def watch_from_outside(self, worker_pids: list[int]) -> None:
        """Follow workers that send no reports, by the scheduler's totals for their processes."""
        self._unseen_workers = [_UnseenWorker(pid, self._clock(), scheduled(str(pid))) for pid in worker_pids]

    def add_start_wait(self, seconds: float, restarted: bool) -> None:
        """Add the wait for a pass to begin, or for its first batch. `restarted`: workers were started anew for it."""
        self.wait_s += seconds
        if restarted:
            self._restart_s += seconds
        elif self.loader.num_workers and self.passes == 1:
            self._startup_s += seconds

    def add_stop_wait(self, seconds: float, restarted: bool) -> None:
        """Add the wait for a pass to end. `restarted`: its workers were not the loader's first."""
        self.wait_s += seconds
        if restarted:
            self._restart_s += seconds

    def add_first_batch(self, wait_s: float, samples: int, restarted: bool) -> None:
        """Add a pass's first batch, whose wait includes the workers' start."""
        self.batches += 1
        self.samples += samples
        self.add_start_wait(wait_s, restarted)

    def add_batches(self, waits_s: list[float], samples: int) -> None:
        """Add batches other than a pass's first, given the wait for each and the samples in all."""
        count = len(waits_s)
        wait_s = sum(waits_s)
        self.batches += count
        self.samples += samples
        self.wait_s += wait_s
        self._later_batches += count
        self._later_wait_s += wait_s

    def result(self) -> Loader:
        """Return the loader's settings with its totals so far."""
        workers_seen = not self._unseen_workers
        pin_s = self.pin_s.copy()
        return replace(
            self.loader,
            training=self._has_trained(),
            batches=self.batches,
            samples=self.samples,
            passes=self.passes,
            wait_s=self.wait_s,
            startup_s=self._startup_s,
            restart_s=self._avoidable_restart_s(),
            effort=self.thread_time if workers_seen else self._unseen_thread_time(),
            workers_seen=workers_seen,
            worker_busy=self._worker_busy_share(),
            pin_s=sum(pin_s.values()) if pin_s else None,
            unused=self.unused,
            objects=self._objects or None,
            batch_read_bytes=self.batch_read_bytes,
        )

    def _has_trained(self) -> bool:
        queue = self._latest_queue
        return self._trained_earlier or (queue is not None and queue.trained)

    def _avoidable_restart_s(self) -> float:
        """The waits around restarts, less the time that each pass's first batch would have taken anyway."""
        if not self._later_batches:
            return self._restart_s
        usual_wait_s = self._later_wait_s / self._later_batches
        first_batch_s = usual_wait_s * self.loader.num_workers  # one worker makes it, with no overlap
        restarts = max(0, self.passes - 1)
        return max(0.0, self._restart_s - first_batch_s * restarts)

    def _worker_busy_share(self) -> float | None:
        if self.thread_time is None or not self.workers_alive_s:
            return None
        return min(1.0, self.thread_time.seconds / self.workers_alive_s)

    def _unseen_thread_time(self) -> ThreadTime | None:
        """From outside, an idle worker looks like one that waits for I/O. So this holds only for a starved loop."""
        total = None
        for pid, noticed_at, before in self._unseen_workers:
            now = scheduled(str(pid))
            if before is None or now is None:
                continue
            spent = ThreadTime(
                seconds=self._clock() - noticed_at,
                cpu_s=now.running_s - before.running_s,
                queued_s=now.queued_s - before.queued_s,
            )
            total = add_thread_times(total, spent)
        if total is None:
            return None
        return replace(total, batches=self.batches)


class _LoaderKey(NamedTuple):
    """What tells one loader's passes from another's. A loader that is made again for each epoch keeps its key.

    Under a trainer, two loaders may differ in nothing but length. Where that is unknown, the data set's id stands in.
    """

    dataset: str
    used_at: Location | None
    batch_size: int | None
    num_workers: int
    length: int | None
    dataset_id: int | None


def _make_key(loader: Loader, dataset_id: int | None = None) -> _LoaderKey:
    """Make a key by the loader's length or, if `dataset_id` is given, by that."""
    return _LoaderKey(
        dataset=loader.dataset,
        used_at=loader.used_at,
        batch_size=loader.batch_size,
        num_workers=loader.num_workers,
        length=loader.length if dataset_id is None else None,
        dataset_id=dataset_id,
    )


class LoaderRegistry:
    """The totals of every loader that has been seen."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.totals: dict[_LoaderKey, LoaderTotals] = {}

    def find_or_add(self, loader: Loader, dataset_id: int) -> LoaderTotals:
        """Return the totals to which a pass of the loader with these settings belongs."""
        key = _make_key(loader, dataset_id)
        length_is_settled = loader.length is not None or loader.iterable
        if length_is_settled and key not in self.totals:
            key = _make_key(loader)
        if key not in self.totals:
            if len(self.totals) >= MAX_LOADERS:
                return next(reversed(self.totals.values()))
            self.totals[key] = LoaderTotals(loader, self._clock)
        return self.totals[key]

    def key_by_length(self, totals: LoaderTotals) -> LoaderTotals:
        """Move totals that have no batch yet to the key for their length, which has just become known.

        If earlier totals hold that key, the two are merged and the earlier ones returned.
        """
        key = _make_key(totals.loader)
        kept = self.totals.get(key, totals)
        if kept is not totals:
            kept.passes += totals.passes
            kept.wait_s += totals.wait_s
        # Another thread may be reading the dict, so it is replaced whole.
        updated = {other_key: other for other_key, other in self.totals.items() if other is not totals}
        updated[key] = kept
        self.totals = updated
        return kept
