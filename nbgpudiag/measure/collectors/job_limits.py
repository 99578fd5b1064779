"""The job's limits, and the time that the run lost to them."""

from __future__ import annotations

import threading
from dataclasses import replace

import torch

from nbgpudiag.measure import machine
from nbgpudiag.measure.collectors.collector import Collector
from nbgpudiag.measure.data import thread_time
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.record.model import Machine, Record

# Each read of another thread's totals takes the GIL from the training thread, and a process may have a hundred threads.
# So during the run they are read only if that thread has itself queued for this share of the time.
CROWDED_SHARE = 0.02


class LimitsCollector(Collector):
    """Fills `Record.machine`."""

    loss = "The job's limits are unknown"

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(measurement)
        self._machine = Machine()
        self._cgroup: machine.Cgroup | None = None
        self._task = ""  # the training thread's folder in /proc
        self._throttled_before_s: float | None = None
        self._queued_before_s: float | None = None
        self._others_queued_before_s: dict[str, float] = {}

    def prepare(self) -> None:
        self._cgroup = machine.Cgroup()
        self._machine = machine.describe(self._cgroup)
        self._task = f"self/task/{threading.get_native_id()}"
        self._throttled_before_s = self._throttled_s()
        self._queued_before_s = self._queued_s()
        self._others_queued_before_s = thread_time.other_threads_queued_s(self._task)
        if self._queued_before_s is None:
            self.measurement.note(
                "This system does not report time spent waiting for a core, which may pass for waiting on files."
            )

    def finish(self) -> None:
        self._machine = replace(self._machine, torch_threads=torch.get_num_threads())  # the cell may have set it

    def contribute(self, record: Record) -> Record:
        queued_s = _increase(self._queued_before_s, self._queued_s())
        reads_others = record.outcome != "running" or (queued_s or 0.0) > CROWDED_SHARE * record.wall_s
        described = replace(
            self._machine,
            throttled_s=_increase(self._throttled_before_s, self._throttled_s()),
            queued_s=queued_s,
            other_thread_queued_s=self._other_thread_queued_s() if reads_others else None,
        )
        return replace(record, machine=described)

    def _throttled_s(self) -> float | None:
        return self._cgroup.throttled_s() if self._cgroup else None

    def _other_thread_queued_s(self) -> float | None:
        now = thread_time.other_threads_queued_s(self._task) if self._task else {}
        before = self._others_queued_before_s
        return max((queued_s - before.get(task, 0.0) for task, queued_s in now.items()), default=None)

    def _queued_s(self) -> float | None:
        scheduled = thread_time.scheduled(self._task) if self._task else None
        return None if scheduled is None else scheduled.queued_s


def _increase(before: float | None, now: float | None) -> float | None:
    if before is None or now is None:
        return None
    return now - before
