"""The profiler that runs inside each DataLoader worker, under any start method. A failure here only ends profiling."""

from __future__ import annotations

import socket
from collections import deque
from collections.abc import Callable
from statistics import fmean, median
from time import perf_counter
from types import FrameType
from typing import Any

from nbgpudiag.measure.data import loader_internals
from nbgpudiag.measure.data.read_meter import ReadMeter
from nbgpudiag.measure.data.thread_time import SLOW_FETCH_S, ThreadStopwatch
from nbgpudiag.measure.data.worker_reports import MAX_REPORT_SPOTS, WorkerReport, send_report
from nbgpudiag.measure.sampling import activity, timer
from nbgpudiag.measure.sampling.data_files import FileFinder
from nbgpudiag.measure.sampling.sampler import Sampler, Spot, Tally
from nbgpudiag.record.model import ThreadTime
from nbgpudiag.record.vocabulary import Activity
from nbgpudiag.runtime import user_code
from nbgpudiag.runtime.guard import guarded
from nbgpudiag.runtime.patches import Patches

# A worker that is idle for this long sends its report and stops its timer. A shorter time would do so between most
# batches, and a longer one would keep waking persistent workers that have nothing to do.
REST_AFTER_S = 0.25
# The time between reports is a share of the worker's age, up to a limit. So a short-lived worker reports early, and a
# long-lived one costs little and still keeps the live panel current.
REPORT_INTERVAL_SHARE = 1 / 3
MAX_REPORT_INTERVAL_S = 1.0
# A look at one fetch, and at the gap before it, reads the scheduler and /proc. Like reports, looks come further apart
# as the worker ages, up to this interval.
MAX_LOOK_INTERVAL_S = 0.2
RECENT_GAPS = 16  # stand for the gaps that were not timed
MIN_WAITING_SHARE = 1 / 3  # of the fetches' time, neither on a core nor queued for one: they may wait for files


class WorkerMain:
    """Stands in for a library's worker loop while a loader starts workers, and runs that loop under a profiler."""

    def __init__(
        self,
        channel: socket.socket,
        launch_id: int,
        origin: float,
        sample_stacks: bool,
        worker_module: str,
    ) -> None:
        self._channel = channel
        self._launch_id = launch_id
        self._origin = origin
        self._sample_stacks = sample_stacks
        self._worker_module = worker_module
        self._loop = loader_internals.worker_loop(worker_module)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker looks the loop up again: pickling it would fail while this object holds its name.
        arguments = (self._channel, self._launch_id, self._origin, self._sample_stacks, self._worker_module)
        return WorkerMain, arguments

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        profiler = _WorkerProfiler(self._channel, self._launch_id, self._origin)
        start = guarded(profiler.start, on_error=profiler.stop)
        start(self._sample_stacks)
        try:
            self._loop(*args, **kwargs)
        finally:
            send_last_report = guarded(profiler.report, on_error=profiler.stop)
            send_last_report()
            profiler.stop()


class _WorkerProfiler:
    """Times one worker's fetches, samples its stack during them, and sends reports of both."""

    def __init__(self, channel: socket.socket, launch_id: int, origin: float) -> None:
        self._channel = channel
        self._launch_id = launch_id
        self._sampler = Sampler(self._classify, self.stop)
        self._sampler.origin = origin
        self._files = FileFinder()
        self._reads = ReadMeter()
        self._patches = Patches()

        self._started_at = perf_counter()
        self._report_due_at = self._started_at
        self._is_fetching = False
        self._fetch_ended_at = self._started_at
        self._fetches_are_slow = False  # by the latest report
        self._fetches_wait = False
        self._look_due_at = self._started_at
        self._is_looking = False  # at the fetch under way
        self._gap: ThreadStopwatch | None = None  # runs between two fetches, before a look
        self._gaps: deque[ThreadTime] = deque(maxlen=RECENT_GAPS)
        self._reset_totals()

    def start(self, sample_stacks: bool) -> None:
        """Patch the fetchers. The sampler rests until the first fetch."""
        if sample_stacks and not timer.obstacle():
            self._sampler.ticker.start()
        self._sampler.resting = True
        for fetcher in loader_internals.FETCHERS:
            self._patches.set(fetcher, "fetch", self._wrap_fetch(fetcher.fetch))

    def report(self) -> None:
        """Send the totals since the last report. If the inbox is full, they go with the next one."""
        now = perf_counter()
        age_s = now - self._started_at
        self._report_due_at = now + min(MAX_REPORT_INTERVAL_S, REPORT_INTERVAL_SHARE * age_s)
        since_report = self._since_report.read()
        fetching = self._fetching_time(since_report)
        if fetching:
            self._fetches_are_slow = fetching.seconds > SLOW_FETCH_S * fetching.batches
            self._fetches_wait = fetching.waiting_s > MIN_WAITING_SHARE * fetching.seconds
        report = WorkerReport(
            launch_id=self._launch_id,
            alive_s=since_report.seconds,
            thread_time=fetching,
            tally=_largest_spots(self._sampler.tally),
            paths=self._files.paths,
            opens_per_batch=self._files.opens_per_batch,
            batch_read_bytes=self._reads.batch_bytes,
        )
        if send_report(self._channel, report):
            self._sampler.tally = {}
            self._files.paths.clear()
            self._reset_totals()

    def stop(self, _error: Exception | None = None) -> None:
        """End all profiling in this worker. It is also the error handler, since a worker has nowhere to report one."""
        self._sampler.ticker.stop()
        self._files.stop_counting()
        self._patches.undo()

    def _reset_totals(self) -> None:
        self._batches = 0
        self._fetch_s = 0.0
        # One stopwatch spans all the fetches: asking the scheduler for every batch would cost 5 % of a quick one.
        self._since_report = ThreadStopwatch()

    def _wrap_fetch(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """The usual case is written out, since a call through the guard would cost as much again."""
        before_look = guarded(self._before_look, on_error=self.stop)
        after_look = guarded(self._after_look, on_error=self.stop)

        def timed_fetch(*args: Any) -> Any:
            if self._gap or self._sampler.resting:
                before_look()
            began = perf_counter()
            self._is_fetching = True
            try:
                return original(*args)
            finally:
                self._is_fetching = False
                self._fetch_ended_at = perf_counter()
                self._batches += 1
                self._fetch_s += self._fetch_ended_at - began
                if self._is_looking or self._fetch_ended_at > self._look_due_at:
                    after_look()

        return timed_fetch

    def _before_look(self) -> None:
        """End the timing of the gap before this fetch, and watch what the fetch reads."""
        if self._sampler.resting:
            self._sampler.resume()
        if gap := self._gap:
            self._gap = None
            self._gaps.append(gap.read())
            self._is_looking = True
            if self._fetches_are_slow:
                self._reads.start()
            if self._fetches_wait:
                self._files.count_opens()

    def _after_look(self) -> None:
        """End the watching of this fetch, report if that is due, and now and then time the gap that follows."""
        self._is_looking = False
        self._files.stop_counting()
        self._reads.stop()
        now = perf_counter()
        if now > self._report_due_at:
            self.report()
        if now > self._look_due_at:
            self._look_due_at = now + min(MAX_LOOK_INTERVAL_S, REPORT_INTERVAL_SHARE * (now - self._started_at))
            self._gap = ThreadStopwatch()

    def _classify(self, leaf: FrameType | None, waited: bool) -> Spot | None:
        """Name what a sampled stack is doing, or return None for a stack outside any fetch."""
        if not self._is_fetching:
            if perf_counter() - self._fetch_ended_at > REST_AFTER_S:
                self._sampler.resting = True
                self.report()
            return None
        if waited:
            self._files.look_at(leaf)
        user_frame = user_code.user_frame(leaf)
        doing = activity.loading(leaf, user_frame)
        if doing == Activity.START_WORKERS:  # a forked worker's stack still holds the frames that started it
            return None
        return Spot(user_code.user_line(user_frame), "data", doing, loading=True)

    def _fetching_time(self, whole: ThreadTime) -> ThreadTime | None:
        """The time in fetches: the `whole` time since the last report, less a typical gap for each batch."""
        if not self._batches:
            return None
        gaps = self._gaps or [ThreadTime(0.0, 0.0, 0.0, 0)]
        cpu_s = whole.cpu_s - self._batches * median(gap.cpu_s for gap in gaps)
        cpu_s = min(max(0.0, cpu_s), self._fetch_s)
        queued_s = whole.queued_s
        if queued_s is not None:  # queueing between fetches would hide their waits for files
            queued_s -= self._batches * fmean(gap.queued_s or 0.0 for gap in gaps)
            queued_s = min(max(0.0, queued_s), self._fetch_s - cpu_s)
        return ThreadTime(self._fetch_s, cpu_s, queued_s, self._batches)


def _largest_spots(tally: Tally) -> Tally:
    tally = tally.copy()  # the sampler's signal handler may add a spot at any moment
    spots = sorted(tally, key=lambda spot: tally[spot].seconds, reverse=True)
    return {spot: tally[spot] for spot in spots[:MAX_REPORT_SPOTS]}
