"""The host memory of the process and its workers, against the job's limit."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from nbgpudiag.measure.collectors.collector import Collector, add_overhead
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.measure.memory.host_monitor import HostMemoryMonitor
from nbgpudiag.record.model import Record

# The shared memory at which the loop's variables are first searched for kept batches. It doubles with each search.
FIRST_SEARCH_BYTES = 8 * 2**20


class HostMemoryCollector(Collector):
    """Fills `Record.host_memory`."""

    loss = "Host memory was not watched"

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(measurement)
        self._monitor: HostMemoryMonitor | None = None
        self._search_at_bytes = FIRST_SEARCH_BYTES

    def prepare(self) -> None:
        measurement = self.measurement
        self._monitor = HostMemoryMonitor(lambda: measurement.wall_s, partial(measurement.attempt, self.loss))
        measurement.between_steps.append(self._check_shared_memory)

    def start(self) -> None:
        if self._monitor:
            self._monitor.thread.start()

    def finish(self) -> None:
        if self._monitor:
            self._monitor.stop()

    def contribute(self, record: Record) -> Record:
        if self._monitor is None:
            return record
        return add_overhead(replace(record, host_memory=self._monitor.memory), self._monitor.cost_s)

    def _check_shared_memory(self) -> None:
        memory = self._monitor.memory if self._monitor else None
        if memory and memory.readings[-1].shared_bytes >= self._search_at_bytes:
            self._search_at_bytes *= 2
            self.measurement.inspector.suspects_growth = True
