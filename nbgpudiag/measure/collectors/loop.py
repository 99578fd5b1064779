"""The loop's steps and their phases."""

from __future__ import annotations

from dataclasses import replace

from nbgpudiag.measure.collectors.collector import Collector, add_overhead
from nbgpudiag.measure.data.batches import UNKNOWN_SIZE
from nbgpudiag.measure.timing.phase_tracker import OTHER
from nbgpudiag.record.model import Record, Span

FAST_STEP_S = 20e-6  # what the fast path costs. It is too small to time as it runs, and is from the overhead benchmark

UNKNOWN_SIZE_NOTE = (
    "Samples were not counted: neither a DataLoader nor the model's input showed how many a batch has. "
    "Compare the time of a step instead."
)


class LoopCollector(Collector):
    """Installs the probes, and fills `Record.steps`, `spans` and `calls`."""

    loss = "Steps and phases are incomplete"

    def prepare(self) -> None:
        self.measurement.probes.install()

    def start(self) -> None:
        self.measurement.dispatcher.armed = True

    def stop(self) -> None:
        measurement = self.measurement
        measurement.attempt(self.loss, measurement.dispatcher.fast_path.exit)
        self._remove_probes()
        measurement.tracker.enter(OTHER)

    def finish(self) -> None:
        measurement = self.measurement
        boundaries = measurement.dispatcher.boundaries
        measurement.counter.finish(
            boundaries.step,
            ended_at=boundaries.ends_at or measurement.tracker.since,
            drained_at=measurement.origin + measurement.wall_s,
        )
        samples = measurement.bursts.aggregator.steps.samples
        if samples and max(samples) == UNKNOWN_SIZE:
            measurement.note(UNKNOWN_SIZE_NOTE)

    def after_fork(self) -> None:
        self._remove_probes()

    def contribute(self, record: Record) -> Record:
        aggregator = self.measurement.bursts.aggregator
        spans = aggregator.spans() or (Span("outside", 0.0, record.wall_s),)
        record = replace(record, spans=spans, calls=aggregator.calls())
        record = self.measurement.counter.sweep.add_models(record, aggregator.turns.copy())
        if record.outcome != "running":
            record = replace(record, steps=aggregator.steps)
        return add_overhead(record, self._cost_s())

    def _remove_probes(self) -> None:
        self.measurement.probes.remove()
        self.measurement.stop_fallback.remove()
        self.measurement.dispatcher.unused_check.stop()
        self.measurement.dispatcher.modules.clear()

    def _cost_s(self) -> float:
        measurement = self.measurement
        fast_path_s = FAST_STEP_S * measurement.dispatcher.fast_path.steps
        return (
            fast_path_s + measurement.tracker.cost.seconds + measurement.bursts.aggregating_s + measurement.inspecting_s
        )
