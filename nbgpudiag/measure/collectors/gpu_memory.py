"""The memory of the model's GPU: the run's peak, and its owners at the peak or at the failure."""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch

from nbgpudiag.measure.collectors.collector import Collector
from nbgpudiag.measure.hooks.probe import Before
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.measure.memory.conclusion import add_memory, find_gpu
from nbgpudiag.measure.memory.loop_notes import LoopNotes
from nbgpudiag.measure.memory.peak import PeakTracker
from nbgpudiag.record.model import Record
from nbgpudiag.runtime import allocator, cuda, passive


class MemoryCollector(Collector):
    """Fills `Record.memory` and `Model.gpu_peak_bytes`."""

    loss = "GPU memory is not divided by owner"

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(measurement)
        self._notes: LoopNotes | None = None
        self._peaks: dict[int, PeakTracker] = {}  # by the GPU's index
        self._grad_modes: set[bool] = set()  # in which a step's peak has been looked for

    def prepare(self) -> None:
        self._notes = LoopNotes(sys._getframe())
        self._peaks = {index: PeakTracker(index, allocator.read_stats(index)) for index in cuda.used_devices()}
        self.measurement.between_steps.append(partial(self.measurement.attempt, self.loss, self._between_steps))
        self._watch(allocator.RESET_PEAK, self._before_reset)
        for function in allocator.RECORD_HISTORY:
            self._watch(function, self._before_history)

    def inspect(self, subject: Any, frame: FrameType) -> None:
        self.measurement.attempt(self.loss, partial(self._inspect, not passive.is_a(subject, torch.nn.Module)))

    def stop(self) -> None:
        for peak in self._peaks.values():
            try:
                peak.read()
            finally:
                peak.stop_recording()

    def contribute(self, record: Record) -> Record:
        peak = self._peaks.get(self.measurement.tracker.gpu_index or 0)
        if peak is None or not record.on_gpu:
            return record
        return replace(record, model=replace(record.model, gpu_peak_bytes=peak.with_cache_bytes))

    def conclude(self, record: Record, error: BaseException | None) -> Record:
        index = find_gpu(record, error)
        if index is None or self._notes is None:
            return record
        return self.contribute(add_memory(record, error, index, self._peak(index), self._notes))

    def _watch(self, function: tuple[Any, str], before: Before) -> None:
        owner, name = function
        if hasattr(owner, name):  # CPU builds lack the allocator
            self.measurement.probes.factory.wrap(owner, name, before)

    def _peak(self, index: int) -> PeakTracker:
        if index not in self._peaks:
            self._peaks[index] = PeakTracker(index, None)
        return self._peaks[index]

    def _between_steps(self) -> None:
        index = self.measurement.tracker.gpu_index
        if index is None or self._notes is None:
            return
        peak = self._peak(index)
        if stats := peak.read():
            peak.record_if_risen(stats.allocated_bytes)
            if self.measurement.counter.steps:
                self._notes.levels.add(stats.allocated_bytes)
            if self._notes.levels.risen_bytes:
                self.measurement.bursts.note_rising_memory()
        self._notes.note_batch(sys._getframe())

    def _inspect(self, before_backward: bool) -> None:
        index = self.measurement.tracker.gpu_index
        if index is None or self._notes is None:
            return
        if before_backward:
            step = self.measurement.dispatcher.boundaries.step
            self._notes.trains_in_train_mode |= bool(step and step.train_mode)
        else:
            self._notes.note_batch(sys._getframe())
        self._notes.count_if_due(index, self.measurement.counter.steps, sys._getframe())
        if torch.is_grad_enabled() not in self._grad_modes:
            self._grad_modes.add(torch.is_grad_enabled())
            self._peak(index).record()

    def _before_reset(self, args: tuple[Any, ...], _: object) -> None:
        if args and type(args[0]) is int:
            self._peak(args[0]).before_reset()

    def _before_history(self, *_: object) -> None:
        """The user's own recording of the allocator's history takes the place of ours, which must not end it later."""
        for peak in self._peaks.values():
            peak.stop_recording()
