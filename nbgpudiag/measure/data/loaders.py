"""Following each pass over a DataLoader: the probes' calls arrive here, and are added to the loader's totals."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter, thread_time
from typing import Any, NamedTuple

from nbgpudiag.measure.data import batches, datasets, loader_internals
from nbgpudiag.measure.data.batch_queue import BatchQueue
from nbgpudiag.measure.data.batch_tensors import count_tensors
from nbgpudiag.measure.data.lengths import LengthFinder
from nbgpudiag.measure.data.loader_totals import LoaderRegistry, LoaderTotals
from nbgpudiag.measure.data.thread_time import SLOW_FETCH_S, ThreadStopwatch, add_thread_times, scheduled
from nbgpudiag.measure.data.worker_launches import WorkerLaunches
from nbgpudiag.measure.sampling.data_files import FileFinder
from nbgpudiag.measure.sampling.lines import as_sample
from nbgpudiag.measure.sampling.sampler import add_tally
from nbgpudiag.record.model import LineSample, Loader, Stage
from nbgpudiag.runtime import passive, user_code

# If a slow fetch spends more than this share neither on a core nor queued for one, the next fetch's file opens are
# counted. Counting slows that fetch, so a lower share would slow loaders that files do not hold up.
IO_WAIT_SHARE = 1 / 3


class Pass(BatchQueue):
    """The state of one DataLoader iterator. A loader that keeps its iterator reuses this for each of its passes."""

    def __init__(self, key: int) -> None:
        super().__init__()
        self.key = key  # the iterator's id
        self.totals: LoaderTotals | None = None  # its loader's, once the iterator has been looked at
        self.batch_size: int | None = None
        self.sizes: deque[int] = deque()  # of the batches whose rows the sampler has handed out
        self.exact = False  # `sizes` lines up with the batches, as none was under way when measuring began
        self.awaits_first_batch = False
        self.restarted = False  # workers were started for this pass, and it is not the loader's first
        self.made_early = False  # by `state_dict`, and its pass has yet to begin
        self.early_launch_id: int | None = None  # of the workers that `state_dict` started
        self.on_dropped: Callable[[], None] | None = None  # may be called at any moment, on any thread
        self.reference: object = None  # a weak reference to the iterator, held so that its callback runs


class LoaderResults(NamedTuple):
    """The loaders' part of a record."""

    loaders: tuple[Loader, ...]
    worker_samples: list[LineSample]


class LoaderTracker:
    """Keeps the totals of every DataLoader that the user's code reads.

    Stack samples in workers are timed from `origin`, and taken only if `sample_workers`. `note` receives a sentence
    for the report when something cannot be measured. `cpu_clock` gives the calling thread's CPU time. Workers are other
    processes, so they always read the system's clocks.
    """

    def __init__(
        self,
        files: FileFinder,
        origin: float,
        sample_workers: bool,
        note: Callable[[str], None],
        clock: Callable[[], float] = perf_counter,
        cpu_clock: Callable[[], float] = thread_time,
    ) -> None:
        self._clock = clock
        self._cpu_clock = cpu_clock
        self._files = files
        self._note = note
        self._registry = LoaderRegistry(clock)
        self._launches = WorkerLaunches(origin, sample_stacks=sample_workers)
        self._kept_pass: Pass | None = None  # of the loader that is beginning a pass, if it has kept its iterator
        self._stopwatch: ThreadStopwatch | None = None  # of the fetch that is under way, if that is timed
        self._beginning: weakref.ref[Any] | None = None  # the loader that is beginning a pass

        self.passes: dict[int, Pass] = {}  # by the id of each living iterator
        self.lengths = LengthFinder()
        self.launch_patches = self._launches.patches  # in place while a loader starts its workers
        self.worker_cpu_s = 0.0

    def any_seen(self) -> bool:
        """Whether the user's code has read any DataLoader."""
        return bool(self._registry.totals)

    def pass_of(self, iterator: Any) -> Pass:
        """Return an iterator's state, which is made at the first call and dropped when the iterator is."""
        current = self.passes.get(id(iterator))
        if current is None:
            return self._add_pass(iterator)
        return current

    def _add_pass(self, iterator: Any) -> Pass:
        current = Pass(key=id(iterator))

        def forget(_reference: object) -> None:
            self.passes.pop(current.key, None)
            current.alive = False
            if current.on_dropped:
                current.on_dropped()

        self.passes[current.key] = current
        current.reference = weakref.ref(iterator, forget)
        return current

    # The start and end of a pass

    def before_pass(self, loader: Any, worker_module: str) -> None:
        """Prepare for `iter(loader)`, which may start workers with the loop in `worker_module`."""
        self._beginning = weakref.ref(loader)
        kept_iterator = loader_internals.kept_iterator(loader)
        self._kept_pass = None if kept_iterator is None else self.pass_of(kept_iterator)
        if self._kept_pass and not self._kept_pass.made_early:  # what the last pass left unread is discarded
            self._kept_pass.sizes.clear()
            self._kept_pass.pending.clear()
        if passive.attribute(loader, "num_workers") != 0:
            self._launches.begin(worker_module)

    def after_pass_began(self, iterator: Any, seconds: float) -> None:
        """Count a pass, given what `iter(loader)` returned and how long it took."""
        launch_id = self._launches.end()
        if not isinstance(iterator, loader_internals.BASE_ITERATOR):  # such as when the call raised
            return
        current = self.pass_of(iterator)
        if current is self._kept_pass:  # this call started no workers
            launch_id = current.early_launch_id
        totals = current.totals or self._attach(current, iterator, workers_report=launch_id is not None)

        current.alive = True
        current.exact = True
        current.awaits_first_batch = True
        current.made_early = False
        current.early_launch_id = None
        current.restarted = launch_id is not None and totals.passes > 0

        totals.passes += 1
        totals.count_object(self._beginning)
        totals.add_start_wait(seconds, current.restarted)
        if launch_id is not None:
            self._launches.assign(launch_id, totals)

    def before_state_dict(self, worker_module: str, args: tuple[Any, ...], _kwargs: object) -> Any:
        """Prepare for a stateful loader's `state_dict`, which makes the next pass's iterator if the loader has none.

        Returns the loader in that case, and otherwise None.
        """
        loader = args[0]
        if loader_internals.kept_iterator(loader) is not None:
            return None
        self.before_pass(loader, worker_module)
        return loader

    def after_state_dict(self, loader: Any, _state: object) -> None:
        """Remember the iterator that `state_dict` has made, and its workers, until its pass begins."""
        launch_id = self._launches.end()
        iterator = loader_internals.kept_iterator(loader)
        if iterator is not None:
            current = self.pass_of(iterator)
            current.made_early = True
            current.early_launch_id = launch_id

    def after_shutdown(self, seconds: float) -> None:
        """Add the wait for workers whose iterator was dropped halfway. They are taken to be the latest launched."""
        totals = self._launches.latest_totals
        if totals:
            totals.add_stop_wait(seconds, restarted=totals.passes > 1)

    def _attach(self, current: Pass, iterator: Any, workers_report: bool) -> LoaderTotals:
        """Link an iterator to its loader's totals. `workers_report`: any workers of its own hold a profiler."""
        used_at = user_code.user_line(sys._getframe())
        loader = loader_internals.describe(iterator, used_at, self.lengths)
        dataset = loader_internals.dataset_of(iterator)
        totals = self._registry.find_or_add(loader, dataset_id=id(dataset))
        totals.follow(current)
        current.totals = totals
        current.batch_size = loader.batch_size
        current.exact = not loader.num_workers
        if loader.num_workers and not workers_report:
            totals.watch_from_outside(loader_internals.worker_pids(iterator))
            self._files.look_in([datasets.core_dataset(dataset)])
            self._note(
                f"The workers that load {loader.dataset} were started before the cell, so their lines could not be "
                "seen. Make the DataLoader again to see them."
            )
        return totals

    # Fetches. These run for every batch outside the fast path, so only their rare cases are separate methods.

    def before_fetch(self, iterator: Any, timed: bool) -> Pass:
        """Prepare for `next(iterator)`, and return the iterator's state. `timed`: the step's phases are being timed."""
        current = self.pass_of(iterator)
        totals = current.totals or self._attach(current, iterator, workers_report=False)
        if totals.loader.num_workers:  # workers time their own fetches
            return current
        was_slow = totals.last_wait_s > SLOW_FETCH_S
        if was_slow or timed:
            if was_slow and totals.batches:
                totals.reads.start()
            self._stopwatch = ThreadStopwatch(self._clock, self._cpu_clock)
            if totals.waits_on_io:
                self._files.count_opens()
        return current

    def after_fetch(self, iterator: Any, current: Pass, batch: Any, ended: bool, seconds: float) -> None:
        """Count the batch that `next(iterator)` took `seconds` to give. `ended`: the call raised instead."""
        totals = current.totals
        assert totals, "before_fetch attaches every pass"
        stopwatch = self._stopwatch
        self._stopwatch = None
        if stopwatch:
            self._files.stop_counting()
        if totals.loader.length is None and not totals.loader.iterable:
            totals = self._learn_length(iterator, current, totals, ended)
        if ended:
            current.alive = False
            totals.add_stop_wait(seconds, current.restarted)
            return

        if stopwatch:
            spent = stopwatch.read()
            totals.reads.stop()
            totals.batch_read_bytes = totals.reads.batch_bytes
            is_second = totals.batches == 1  # the first batch's one-off costs would outweigh a few quick ones
            totals.thread_time = add_thread_times(None if is_second else totals.thread_time, spent)
            totals.waits_on_io = spent.waiting_s > max(SLOW_FETCH_S, IO_WAIT_SHARE * seconds)
        elif seconds > SLOW_FETCH_S:
            _read_pin_time(iterator, totals)
        totals.last_wait_s = seconds

        size = current.sizes.popleft() if current.sizes else batches.UNKNOWN_SIZE
        if size == batches.UNKNOWN_SIZE or not current.exact:
            size = batches.sample_count(batch, totals.loader.batch_size)
        current.pending.append(size)
        if not totals.batches:
            totals.loader = replace(
                totals.loader, batch_bytes=batches.size_bytes(batch) or None, batch_tensors=count_tensors(batch)
            )

        samples = max(0, size)
        if current.awaits_first_batch:
            current.awaits_first_batch = False
            totals.add_first_batch(seconds, samples, current.restarted)
        else:
            totals.add_batches([seconds], samples)

    # Lengths

    def after_len(self, loader: Any, length: object) -> None:
        """Remember the result of someone else's call of `len(loader)`."""
        sampler = passive.attribute(loader, "batch_sampler")
        if sampler is None:
            sampler = passive.attribute(loader, "sampler")
        if type(length) is int:
            self.lengths.remember(sampler, length)

    def _learn_length(self, iterator: Any, current: Pass, totals: LoaderTotals, ended: bool) -> LoaderTotals:
        """Try again for the loader's length, and return the totals to go on with.

        Stock samplers ask for the data set's length only at the first fetch. Failing that, a whole pass shows it.
        """
        length = self.lengths.find(loader_internals.index_sampler_of(iterator))
        if length is None and ended:
            error_type, _, _ = sys.exc_info()
            if error_type is StopIteration:
                length = loader_internals.batches_yielded(iterator)
        if length is None:
            return totals
        totals.loader = replace(totals.loader, length=length)
        if totals.batches or totals.loader.num_workers:  # batches or workers' reports are already tied to these totals
            return totals
        kept = self._registry.key_by_length(totals)
        if kept is not totals:
            kept.follow(current)
            current.totals = kept
        return kept

    # Results

    def read_inbox(self) -> None:
        """Add the workers' waiting reports to their loaders' totals."""
        for report in self._launches.receive():
            self._files.paths.update(report.paths)
            if report.opens_per_batch:
                self._files.opens_per_batch = report.opens_per_batch
            totals = self._launches.totals_of(report.launch_id)
            if totals is None:
                continue
            if report.batch_read_bytes is not None:
                totals.batch_read_bytes = report.batch_read_bytes
            totals.workers_alive_s += report.alive_s
            add_tally(totals.worker_tally, report.tally)
            if report.thread_time:
                totals.thread_time = add_thread_times(totals.thread_time, report.thread_time)
                self.worker_cpu_s += report.thread_time.cpu_s

    def results(self) -> LoaderResults:
        """Return the loaders and their workers' stack samples so far. Any thread may call it."""
        loaders = []
        worker_samples = []
        for totals in self._registry.totals.copy().values():
            loader = totals.result()
            loaders.append(loader)
            stage: Stage = "training" if loader.training else "evaluation"
            for spot, time in totals.worker_tally.copy().items():
                worker_samples.append(as_sample(spot, time, stage, worker=True))
        return LoaderResults(tuple(loaders), worker_samples)

    def close(self, forked: bool = False) -> None:
        """Let go of the user's iterators and stop hearing from workers. `forked`: this is a child's copy."""
        self._files.stop_counting()
        for current in self.passes.copy().values():
            current.reference = None
        self._launches.close(forked)


def _read_pin_time(iterator: Any, totals: LoaderTotals) -> None:
    """Update the CPU time of the iterator's pinning thread, if it has one."""
    thread_id = loader_internals.pin_thread_id(iterator)
    if thread_id is None:
        return
    spent = scheduled(f"self/task/{thread_id}")
    if spent:
        totals.pin_s[thread_id] = spent.running_s
