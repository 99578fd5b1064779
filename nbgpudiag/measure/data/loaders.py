"""What each DataLoader is and does. Owns what is read of its private attributes."""

from __future__ import annotations

import itertools
import socket
import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.utils import data

from nbgpudiag.measure.data import batches
from nbgpudiag.measure.data.batch_queue import BatchQueue
from nbgpudiag.measure.data.lengths import Lengths
from nbgpudiag.measure.data.thread_time import Stopwatch, add_efforts, scheduled
from nbgpudiag.measure.data.workers import Inbox, WorkerMain
from nbgpudiag.measure.sampling.data_files import FileFinder
from nbgpudiag.measure.sampling.lines import as_sample
from nbgpudiag.measure.sampling.sampler import Tally, add_tally
from nbgpudiag.record.model import LineSample, Loader, ThreadTime
from nbgpudiag.runtime import passive, user_code
from nbgpudiag.runtime.patches import Patches

MAX_LOADERS = 32
MAX_TOKENS = 256
SLOW_FETCH_S = 0.002  # a slower fetch is always worth the 30 µs of asking the scheduler about it


class Library(NamedTuple):
    """Where a library keeps a DataLoader that has an `__iter__` and a worker loop of its own."""

    module: str
    loader: str
    worker_iterator: str
    worker_module: str  # whose `_worker_loop` the workers are started with
    sampler_module: str


LIBRARIES = (
    Library(
        "torch.utils.data.dataloader",
        "DataLoader",
        "_MultiProcessingDataLoaderIter",
        "torch.utils.data._utils.worker",
        "torch.utils.data.sampler",
    ),
    Library(
        "torchdata.stateful_dataloader.stateful_dataloader",
        "StatefulDataLoader",
        "_StatefulMultiProcessingDataLoaderIter",
        "torchdata.stateful_dataloader.stateful_dataloader",
        "torchdata.stateful_dataloader.sampler",
    ),
)


def core_dataset(dataset: Any) -> Any:
    """The data set within any subsets and concatenations."""
    inner = None
    if passive.is_a(dataset, data.Subset):
        inner = passive.attribute(dataset, "dataset")
    elif passive.is_a(dataset, data.ConcatDataset):
        joined = passive.attribute(dataset, "datasets")
        inner = joined[0] if type(joined) is list else None
    return dataset if inner is None else core_dataset(inner)


def _describe(iterator: Any, line: user_code.Line | None, lengths: Lengths) -> Loader:
    dataset, sampler = core_dataset(iterator._dataset), iterator._index_sampler
    iterable = data.IterableDataset in type(dataset).__mro__
    reader = passive.class_attribute(type(dataset), "__iter__" if iterable else "__getitem__")
    method = passive.attribute(reader, "__code__")
    batch_size = passive.attribute(sampler, "batch_size")
    own = method is not None and user_code.package_of(method.co_filename) is None
    workers = getattr(iterator, "_workers", None)
    return Loader(
        dataset=type(dataset).__name__,
        batch_size=batch_size if iterator._auto_collation and type(batch_size) is int else None,
        num_workers=iterator._num_workers,
        pin_memory=bool(iterator._pin_memory),
        persistent_workers=iterator._persistent_workers,
        prefetch_factor=getattr(iterator, "_prefetch_factor", None),
        start_method=getattr(workers[0], "_start_method", None) if workers else None,
        iterable=iterable,
        in_memory=type(dataset) in (data.TensorDataset, torch.Tensor, list, tuple)
        or type(dataset).__name__ == "ndarray",
        length=None if iterable else lengths.of(sampler),
        used_at=user_code.location(line),
        reads_at=user_code.location((method.co_filename, method.co_firstlineno)) if method and own else None,
    )


def _key(loader: Loader, dataset_id: int | None = None) -> tuple[Any, ...]:
    """What tells a loader's passes from another's.

    Under a trainer, two loaders may differ in nothing but length. Where that is unknown, the data set's id stands in.
    """
    length = loader.length if dataset_id is None else None
    return loader.dataset, loader.used_at, loader.batch_size, loader.num_workers, length, dataset_id


def length_of(sized: Any) -> int | None:
    """For reruns only: it calls the user's `__len__`, which measuring must not."""
    with suppress(TypeError, NotImplementedError):
        return len(sized)
    return None


class Log:
    """One loader's running totals, over all of its passes."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.batches = self.samples = self.passes = 0
        self.wait_s = self.startup_s = self.restart_s = self.alive_s = 0.0
        self.later_wait_s, self.later_batches = 0.0, 0  # leaving out each pass's first batch
        self.trained = self.unused = self.waits = False
        self.last_wait_s = 1.0
        self.effort: ThreadTime | None = None
        self.tally: Tally = {}
        self.pin_s: dict[int, float] = {}
        self.unseen: dict[int, tuple[float, tuple[float, float] | None]] = {}
        self.latest: Pass | None = None

    def follow(self, current: Pass) -> None:
        self.trained = self.trained or bool(self.latest and self.latest.trained)
        self.latest = current
        current.log = self

    def add_batches(self, waits: list[float], samples: int) -> None:
        """Batches other than a pass's first."""
        self.batches, self.samples = self.batches + len(waits), self.samples + samples
        self.later_batches, self.later_wait_s = self.later_batches + len(waits), self.later_wait_s + sum(waits)
        self.wait_s += sum(waits)

    def result(self) -> Loader:
        effort = self._unseen_effort() if self.unseen else self.effort
        # Each pass's first batch would have taken its usual time anyway.
        usual_s = self.later_wait_s / self.later_batches if self.later_batches else 0.0
        return replace(
            self.loader,
            training=self.trained or bool(self.latest and self.latest.trained),
            batches=self.batches,
            samples=self.samples,
            passes=self.passes,
            wait_s=self.wait_s,
            startup_s=self.startup_s,
            restart_s=max(0.0, self.restart_s - usual_s * self.loader.num_workers * max(0, self.passes - 1)),
            effort=effort,
            workers_seen=not self.unseen,
            worker_busy=min(1.0, self.effort.seconds / self.alive_s) if self.effort and self.alive_s else None,
            pin_s=sum(self.pin_s.copy().values()) if self.pin_s else None,
            unused=self.unused,
        )

    def _unseen_effort(self) -> ThreadTime | None:
        """From outside, an idle worker looks like a waiting one: this holds only while the loop is starved."""
        for_all = None
        for pid, (since, before) in self.unseen.copy().items():
            if before and (now := scheduled(str(pid))):
                for_all = add_efforts(
                    for_all, ThreadTime(perf_counter() - since, now[0] - before[0], now[1] - before[1])
                )
        return for_all and replace(for_all, batches=self.batches)


class Pass(BatchQueue):
    """One iterator."""

    def __init__(self, key: int) -> None:
        super().__init__()
        self.key = key
        self.batch_size: int | None = None
        self.log: Log | None = None
        self.sizes: deque[int] = deque()  # of the batches that the sampler has handed out
        self.exact = False  # `sizes` lines up with the batches
        self.first = self.restarted = False
        self.made_early = False  # and the pass has yet to begin
        self.early_token: int | None = None  # of the workers that were started then
        self.reference: object = None


class LoaderTracker:
    def __init__(self, files: FileFinder, origin: float, sample_workers: bool, note: Callable[[str], None]) -> None:
        self._files, self._origin, self._sample_workers, self._note = files, origin, sample_workers, note
        self._logs: dict[tuple[Any, ...], Log] = {}
        self.passes: dict[int, Pass] = {}
        self._tokens: dict[int, Log] = {}
        self._unused_tokens = itertools.count(1)
        self._token = 0  # of the latest workers
        self._launching: int | None = None
        self._earlier_pass: Pass | None = None  # of the loader that is beginning one, if it has kept its iterator
        self.lengths = Lengths()
        self._inbox: Inbox | None = None
        self._stopwatch: Stopwatch | None = None
        self.starting = Patches()
        self.worker_cpu_s = 0.0

    def any_seen(self) -> bool:
        return bool(self._logs)

    def pass_of(self, iterator: Any) -> Pass:
        if (found := self.passes.get(key := id(iterator))) is None:
            found = self.passes[key] = Pass(key)

            def forget(_: object) -> None:
                self.passes.pop(key, found).alive = False

            found.reference = weakref.ref(iterator, forget)
        return found

    def before_pass(self, loader: Any, worker_module: str) -> None:
        kept = passive.attribute(loader, "_iterator")
        self._earlier_pass = None if kept is None else self.pass_of(kept)
        if self._earlier_pass and not self._earlier_pass.made_early:
            self._earlier_pass.sizes.clear()
            self._earlier_pass.pending.clear()
        if passive.attribute(loader, "num_workers") != 0 and hasattr(socket, "MSG_DONTWAIT"):
            self._inbox = self._inbox or Inbox()
            self._launching = next(self._unused_tokens)
            main = WorkerMain(self._inbox.writer, self._launching, self._origin, self._sample_workers, worker_module)
            self.starting.set(sys.modules[worker_module], "_worker_loop", main)

    def after_pass_began(self, iterator: Any, seconds: float) -> None:
        self.starting.undo()
        token, self._launching = self._launching, None
        if isinstance(iterator, data.dataloader._BaseDataLoaderIter):
            current = self.pass_of(iterator)
            if current is self._earlier_pass:  # no workers were started just now
                token = current.early_token
            log = current.log or self._attach(current, iterator, watched=token is not None)
            current.exact, current.alive, current.first = True, True, True
            current.made_early = False
            current.early_token = None
            current.restarted = token is not None and log.passes > 0
            log.passes += 1
            self._charge(current, log, seconds)
            if token is not None:
                self._token = token
                self._tokens[token] = log
                if len(self._tokens) > MAX_TOKENS:
                    del self._tokens[next(iter(self._tokens))]

    def before_state_dict(self, worker_module: str, args: tuple[Any, ...], _: object) -> Any:
        """A stateful loader that is asked for its state before a pass makes that pass's iterator at once."""
        loader = args[0]
        if passive.attribute(loader, "_iterator") is not None:
            return None
        self.before_pass(loader, worker_module)
        return loader

    def after_state_dict(self, loader: Any, _: object) -> None:
        self.starting.undo()
        token, self._launching = self._launching, None
        if (iterator := passive.attribute(loader, "_iterator")) is not None:
            current = self.pass_of(iterator)
            current.made_early = True
            current.early_token = token

    def _attach(self, current: Pass, iterator: Any, watched: bool) -> Log:
        loader = _describe(iterator, user_code.user_line(sys._getframe()), self.lengths)
        key = _key(loader, id(iterator._dataset))
        if key not in self._logs and (loader.length is not None or loader.iterable):
            key = _key(loader)
        if key not in self._logs and len(self._logs) >= MAX_LOADERS:
            key = next(reversed(self._logs))
        log = self._logs.setdefault(key, Log(loader))
        log.follow(current)
        current.exact, current.batch_size = not loader.num_workers, loader.batch_size
        if loader.num_workers and not watched:
            log.unseen = {process.pid: (perf_counter(), scheduled(str(process.pid))) for process in iterator._workers}
            self._files.look_in([core_dataset(iterator._dataset)])
            self._note(
                f"The workers that load {loader.dataset} were started before the cell, so their lines could not be "
                "seen. Make the DataLoader again to see them."
            )
        return log

    @staticmethod
    def _charge(current: Pass, log: Log, seconds: float) -> None:
        log.wait_s += seconds
        if current.restarted:
            log.restart_s += seconds
        elif log.loader.num_workers and log.passes == 1:
            log.startup_s += seconds

    def before_fetch(self, iterator: Any, timed: bool) -> Pass:
        current = self.pass_of(iterator)
        log = current.log or self._attach(current, iterator, watched=False)
        if (timed or log.last_wait_s > SLOW_FETCH_S) and not log.loader.num_workers:
            self._stopwatch = Stopwatch()
            if log.waits:
                self._files.count_opens()
        return current

    def after_fetch(self, iterator: Any, current: Pass, batch: Any, ended: bool, seconds: float) -> None:
        assert current.log
        log, stopwatch, self._stopwatch = current.log, self._stopwatch, None
        if stopwatch:
            self._files.stop_counting()
        if log.loader.length is None and not log.loader.iterable:
            log = self._learn_length(iterator, current, log, ended)
        if ended:
            current.alive = False
            log.wait_s += seconds
            if current.restarted:
                log.restart_s += seconds
            return
        if stopwatch:
            effort = stopwatch.read()
            log.effort, log.waits = add_efforts(log.effort, effort), effort.waiting_s > max(SLOW_FETCH_S, seconds / 3)
        elif seconds > SLOW_FETCH_S and (pinner := getattr(iterator, "_pin_memory_thread", None)):
            spent = scheduled(f"self/task/{pinner.native_id}")
            log.pin_s.update({pinner.native_id: spent[0]} if spent else {})
        size = current.sizes.popleft() if current.sizes else -1
        if size < 0 or not current.exact:
            size = batches.sample_count(batch, log.loader.batch_size)
        current.pending.append(size)
        if not log.batches:
            log.loader = replace(log.loader, batch_bytes=batches.size_bytes(batch) or None)
        log.last_wait_s = seconds
        if current.first:
            current.first, log.batches, log.samples = False, log.batches + 1, log.samples + max(0, size)
            self._charge(current, log, seconds)
        else:
            log.add_batches([seconds], max(0, size))

    def _learn_length(self, iterator: Any, current: Pass, log: Log, ended: bool) -> Log:
        """Stock samplers ask for the data set's length only at the first fetch. Returns the log to go on with."""
        length = self.lengths.of(iterator._index_sampler)
        if length is None and ended and sys.exc_info()[0] is StopIteration:
            length = iterator._num_yielded
        if length is None:
            return log
        log.loader = replace(log.loader, length=length)
        return log if log.batches or log.loader.num_workers else self._file_by_length(current, log)

    def _file_by_length(self, current: Pass, log: Log) -> Log:
        """Give a log that has no batch yet the key that it would have had, which an earlier log may hold."""
        key = _key(log.loader)
        earlier = self._logs.get(key, log)
        if earlier is not log:
            earlier.passes += log.passes
            earlier.wait_s += log.wait_s
            earlier.follow(current)
        self._logs = {name: other for name, other in self._logs.items() if other is not log} | {key: earlier}
        return earlier

    def after_len(self, loader: Any, length: object) -> None:
        """Someone else has called `len(loader)`."""
        sampler = passive.attribute(loader, "batch_sampler")
        if sampler is None:
            sampler = passive.attribute(loader, "sampler")
        if type(length) is int:
            self.lengths.remember(sampler, length)

    def after_shutdown(self, seconds: float) -> None:
        """Workers were stopped because their iterator, most likely the latest, was dropped halfway."""
        if log := self._tokens.get(self._token):
            log.wait_s += seconds
            log.restart_s += seconds * (log.passes > 1)

    def read_inbox(self) -> None:
        for message in self._inbox.messages() if self._inbox else ():
            self._files.paths.update(message.paths)
            self._files.opens_per_batch = message.opens_per_batch or self._files.opens_per_batch
            if log := self._tokens.get(message.token):
                log.alive_s += message.alive_s
                add_tally(log.tally, message.tally)
                if message.effort:
                    log.effort = add_efforts(log.effort, message.effort)
                    self.worker_cpu_s += message.effort.cpu_s

    def close(self, forked: bool = False) -> None:
        if not forked:
            self.starting.undo()
        self._files.stop_counting()
        for current in self.passes.copy().values():
            current.reference = None
        if self._inbox:
            self._inbox.close(forked)

    def results(self) -> tuple[tuple[Loader, ...], list[LineSample]]:
        logs = list(self._logs.copy().values())
        loaders = tuple(log.result() for log in logs)
        return loaders, [
            as_sample(spot, figures, "training" if loader.training else "evaluation", worker=True)
            for log, loader in zip(logs, loaders)
            for spot, figures in log.tally.copy().items()
        ]
