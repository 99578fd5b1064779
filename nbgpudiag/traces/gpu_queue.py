"""One GPU's queue of work in a trace: when it was busy, and how far it lagged behind the host."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
from numpy.typing import ArrayLike

from nbgpudiag.traces.event_index import EventIndex
from nbgpudiag.traces.events import GpuEvent
from nbgpudiag.traces.interval_set import IntervalSet, Times

_MAX_LAUNCH_LATENCY_S = 1e-3  # a launch reaches an idle GPU in microseconds, so a longer delay is a wait


class GpuQueue:
    """The work of one GPU.

    `occupied` is when it ran work, or had a launched kernel that could not start. Such a kernel waits for something
    that the trace lacks: another process on the GPU or, with several ranks, a collective. That is not the host's fault.

    `computing` is `occupied` without the time of communication between ranks.
    """

    def __init__(self, index: EventIndex, gpu_index: int) -> None:
        events = [event for event in index.trace.gpu_events if event.gpu_index == gpu_index]
        compute_events = [event for event in events if not event.name.startswith("nccl")]
        main_stream = _find_main_stream(compute_events)
        queued = [event for event in events if event.stream == main_stream]
        launches_s = np.array([index.launch_time_s(event) for event in queued], float)

        launch_order = np.argsort(launches_s)
        ends_s = np.array([event.end_s for event in queued], float)
        self._launches_s = launches_s[launch_order]
        # When the first n launches had all ended, for each n from 0.
        self._drained_s = np.maximum.accumulate(np.append(-np.inf, ends_s[launch_order]))

        starts_s = np.array([event.start_s for event in queued], float)
        is_kernel = np.array([event.kind == "kernel" for event in queued], bool)
        is_delayed = is_kernel & (starts_s - launches_s > _MAX_LAUNCH_LATENCY_S)
        self.occupied = IntervalSet.of(events).with_intervals(launches_s[is_delayed], starts_s[is_delayed])

        has_collectives = len(compute_events) < len(events)
        if index.trace.rank or has_collectives:
            running = IntervalSet.of(compute_events)
            self.computing = running.with_short_gaps_filled(_MAX_LAUNCH_LATENCY_S, within=self.occupied)
        else:
            self.computing = self.occupied

    def completion_times_s(self, host_times_s: ArrayLike) -> Times:
        """Return when a CUDA event would have completed, had one been recorded on the main stream at each time."""
        launched = np.searchsorted(self._launches_s, host_times_s)
        return np.asarray(np.maximum(host_times_s, self._drained_s[launched]))


def _find_main_stream(events: list[GpuEvent]) -> str | None:
    """Return the stream with most kernel time, or None if there are no events."""
    kernel_s: defaultdict[str, float] = defaultdict(float)
    for event in events:
        kernel_s[event.stream] += event.seconds if event.kind == "kernel" else 0.0
    return max(kernel_s, key=lambda stream: kernel_s[stream], default=None)
