"""Sampling inside DataLoader workers, under any start method. A failure here only ends the sampling."""

from __future__ import annotations

import importlib
import pickle
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter, thread_time
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data._utils import fetch

from nbgpudiag.measure.data.thread_time import Stopwatch
from nbgpudiag.measure.sampling import activity, timer
from nbgpudiag.measure.sampling.data_files import FileFinder
from nbgpudiag.measure.sampling.sampler import Sampler, Spot, Tally
from nbgpudiag.record.model import ThreadTime
from nbgpudiag.runtime import user_code
from nbgpudiag.runtime.guard import guarded
from nbgpudiag.runtime.patches import Patches

MAX_MESSAGE = 1 << 16
REST_AFTER_S = 0.25  # idle for this long, a worker reports and stops its timer


class Message(NamedTuple):
    """What one worker did since its last message."""

    token: int
    alive_s: float
    effort: ThreadTime | None
    tally: Tally
    paths: dict[str, int]
    opens_per_batch: int | None


class Inbox:
    """A socket pair, which only this process's own children hold. Workers never wait on it."""

    def __init__(self) -> None:
        self._reader, self.writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._reader.setblocking(False)

    def messages(self) -> Iterator[Message]:
        with suppress(OSError):
            while data := self._reader.recv(MAX_MESSAGE):
                yield pickle.loads(data)

    def close(self, forked: bool = False) -> None:
        """Workers notice at their next message, and stop sampling."""
        self._reader.close()
        if not forked:
            self.writer.close()


class WorkerMain:
    """Stands in for the `_worker_loop` of `module` while a loader starts its workers."""

    def __init__(self, channel: socket.socket, token: int, origin: float, sample: bool, module: str) -> None:
        self._channel, self._token, self._origin, self._sample = channel, token, origin, sample
        self._module = module
        self._loop = importlib.import_module(module)._worker_loop

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerMain, (self._channel, self._token, self._origin, self._sample, self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        watch = _Watch(self._channel, self._token, self._origin)
        guarded(watch.start, watch.stop)(self._sample)
        try:
            self._loop(*args, **kwargs)
        finally:
            guarded(watch.send, watch.stop)()
            watch.stop()


class _Watch:
    def __init__(self, channel: socket.socket, token: int, origin: float) -> None:
        self._channel, self._token = channel, token
        self._sampler, self._files, self._patches = Sampler(self._classify, self.stop), FileFinder(), Patches()
        self._sampler.origin = origin
        self._began: tuple[float, float] | None = None  # the batch under way, by the clock and in CPU time
        self._seconds, self._cpu_s, self._batches = 0.0, 0.0, 0
        self._since_sent = Stopwatch()  # asking the scheduler for every batch would cost 5 % of a quick one
        self._waits = False
        self._born = self._send_at = self._fetched_at = perf_counter()

    def start(self, sample: bool) -> None:
        if sample and not timer.obstacle():
            self._sampler.ticker.start()
        self._sampler.resting = True
        for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            self._patches.set(fetcher, "fetch", self._watched(fetcher.fetch))

    def _watched(self, original: Callable[..., Any]) -> Callable[..., Any]:
        before, after = guarded(self._before, self.stop), guarded(self._after, self.stop)

        def watched(*args: Any) -> Any:
            before()
            try:
                return original(*args)
            finally:
                after()

        return watched

    def _before(self) -> None:
        if self._sampler.resting:
            self._sampler.resume()
        if self._waits:
            self._files.count_opens()
        self._began = perf_counter(), thread_time()

    def _after(self) -> None:
        if self._waits:
            self._files.stop_counting()
        if began := self._began:
            cpu_s, now = thread_time() - began[1], perf_counter()
            self._seconds += now - began[0]
            self._cpu_s += cpu_s
            self._batches += 1
            self._began, self._fetched_at, self._waits = None, now, cpu_s < (now - began[0]) * 2 / 3
            if now > self._send_at:
                self.send()

    def _classify(self, leaf: FrameType | None, waited: bool) -> Spot | None:
        if not self._began:
            if perf_counter() - self._fetched_at > REST_AFTER_S:
                self._sampler.resting = True
                self.send()
            return None
        if waited:
            self._files.look_at(leaf)
        user = user_code.user_frame(leaf)
        doing = activity.loading(leaf, user)  # a forked worker's stack still holds the frames that started it
        return None if doing == "start workers" else Spot(user_code.user_line(user), "data", doing, True)

    def send(self) -> None:
        now, files = perf_counter(), self._files
        largest = dict(sorted(self._sampler.tally.copy().items(), key=lambda item: -item[1].seconds)[:100])
        alive, self._send_at = self._since_sent.read(), now + min(1.0, (now - self._born) / 3)
        queued_s = alive.queued_s and min(alive.queued_s, max(0.0, self._seconds - self._cpu_s))
        effort = ThreadTime(self._seconds, self._cpu_s, queued_s, self._batches) if self._batches else None
        message = Message(self._token, alive.seconds, effort, largest, files.paths, files.opens_per_batch)
        with suppress(BlockingIOError):  # the inbox is full, so this goes with the next message
            self._channel.send(pickle.dumps(message), socket.MSG_DONTWAIT)
            self._sampler.tally, self._since_sent = {}, Stopwatch()
            self._seconds, self._cpu_s, self._batches = 0.0, 0.0, 0
            files.paths.clear()

    def stop(self, _: Exception | None = None) -> None:
        self._sampler.ticker.stop()
        self._files.stop_counting()
        self._patches.undo()
