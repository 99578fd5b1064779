"""Time by line, from stack samples of the training thread."""

from __future__ import annotations

import threading
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from nbgpudiag.measure.collectors.collector import Collector, add_overhead
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.record.model import Record
from nbgpudiag.runtime import user_code

FIRST_GLANCE_S = 0.02  # the line profiler chooses the later intervals


class StackCollector(Collector):
    """Runs the line profiler, and fills `Record.samples`.

    Its thread also reads the DataLoader workers' stack samples as they arrive.
    """

    loss = "Time by line is incomplete"

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(measurement)
        self._lines = measurement.lines
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="nbgpudiag-watch", daemon=True)

    def prepare(self) -> None:
        user_code.forget_sources()

    def start(self) -> None:
        self._lines.sampler.origin = self.measurement.origin
        self._lines.start(self.measurement.options.sampler)
        self._thread.start()

    def inspect(self, subject: Any, frame: FrameType) -> None:
        if isinstance(subject, torch.nn.Module) or not self._lines.loop_code:
            self._lines.loop_code.update(caller.f_code for caller in user_code.stack(frame))

    def stop(self) -> None:
        self._stop_timer(forked=False)
        self._done.set()

    def finish(self) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()
        self._lines.note_late_ticks()

    def after_fork(self) -> None:
        self._stop_timer(forked=True)

    def contribute(self, record: Record) -> Record:
        phase_of_state = self.measurement.bursts.aggregator.phase_of_state()
        samples = self._lines.samples(phase_of_state, record.calls)
        record = replace(record, samples=tuple(samples))
        return add_overhead(record, self._lines.sampler.cost_s)

    def _stop_timer(self, forked: bool) -> None:
        self._lines.sampler.resting = True
        self._lines.sampler.ticker.stop(forked)

    def _watch(self) -> None:
        wait_s = FIRST_GLANCE_S
        try:
            while not self._done.wait(wait_s):
                wait_s = self._lines.glance()
                self.measurement.loaders.read_inbox()
        except Exception as error:
            self.note_failure(error)
