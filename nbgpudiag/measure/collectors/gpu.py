"""The GPUs: which one the model uses, and NVML's readings of them."""

from __future__ import annotations

from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from nbgpudiag.measure.collectors.collector import Collector, add_overhead
from nbgpudiag.measure.gpu import utilization
from nbgpudiag.measure.gpu.monitor import GpuMonitor
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.measure.timing.cuda_events import EventTimer
from nbgpudiag.record.model import Record
from nbgpudiag.record.totals import whole
from nbgpudiag.runtime import cuda


class GpuCollector(Collector):
    """Fills `Record.cards`, `readings` and `gpu_utilization`, and has the phases timed on the model's GPU."""

    loss = "The GPU's figures are incomplete"

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(measurement)
        self._monitor = GpuMonitor(
            measurement.origin, lambda: measurement.loaders.worker_cpu_s, measurement.note, measurement.clock.now
        )
        self._cuda_seen = False

    def prepare(self) -> None:
        self.measurement.attempt("GPU time was not measured", self._follow_model)

    def start(self) -> None:
        self._monitor.origin = self.measurement.origin
        self._monitor.thread.start()

    def inspect(self, subject: Any, frame: FrameType) -> None:
        self._follow_model()

    def stop(self) -> None:
        """Wait for the work that is still queued, which belongs to the run."""
        self._monitor.used = cuda.used_devices() or self._monitor.used
        for index in self._monitor.used:
            torch.cuda.synchronize(index)

    def finish(self) -> None:
        self._monitor.stop()

    def contribute(self, record: Record) -> Record:
        monitor = self._monitor
        versions = dict(record.machine.versions)
        if monitor.driver:
            versions["Driver"] = monitor.driver
        machine = replace(record.machine, no_cuda_reason=monitor.no_cuda_reason, versions=versions)
        record = replace(record, cards=monitor.cards(), readings=monitor.readings.items(), machine=machine)
        ended = self.measurement.ended_at is not None
        record = utilization.add_to(record, monitor.meters, whole(record), ended=ended)
        return add_overhead(record, monitor.cost_s)

    def _follow_model(self) -> None:
        """Time the phases on the model's GPU. Until a model is seen, that is the current GPU, if one is set up."""
        device = torch.device(self.measurement.inspector.model.device or "cuda")
        index = _gpu_index(device)
        if index is not None and not self._cuda_seen:
            self._cuda_seen = True
            self.measurement.probes.install_for_cuda()
            self._monitor.ask_torch()

        tracker = self.measurement.tracker
        if index != tracker.gpu_index:
            tracker.use(None if index is None else EventTimer(index))
        elif tracker.events:
            tracker.events.follow_stream()

        model_is_there = index is not None and index == device.index
        if model_is_there and device.index not in self._monitor.used:
            self._monitor.used = sorted({device.index, *cuda.used_devices()})


def _gpu_index(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    if device.index is None:
        return cuda.active_device()
    return device.index
