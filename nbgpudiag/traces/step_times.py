"""The time of each step of a trace by phase, as a record's `steps` and `spans`.

As in a measured run, a phase lasts until the GPU has done the phase's work, so loading behind kernels costs nothing.
"""

from __future__ import annotations

from array import array

import numpy as np

from nbgpudiag.record.model import PHASES, Span, Stage, Steps
from nbgpudiag.traces.gpu_queue import GpuQueue
from nbgpudiag.traces.host_phases import midpoints
from nbgpudiag.traces.interval_set import Times
from nbgpudiag.traces.traced_loop import TracedLoop

_MAX_SPANS = 200  # keeps a record small, and is enough points for a chart; each change of stage adds one
_MIN_STEPS_FOR_WARM_UP = 4  # a shorter trace cannot spare its first step
_ROUNDING_S = 1e-9  # a phase with less time than this did not occur
_UNKNOWN_SAMPLES = -1  # as `Steps.samples` has it
_COMMUNICATION = PHASES.index("communication")
_TRANSFER = PHASES.index("transfer")


def find_stages(loop: TracedLoop) -> list[Stage]:
    """Return each step's stage, and then "outside", so that any result of `TracedSteps.index_at` indexes the list."""
    stages: list[Stage] = []
    for is_training in loop.steps.is_training:
        stages.append("training" if is_training else "evaluation")
    if loop.steps.may_start_job and loop.steps.count >= _MIN_STEPS_FOR_WARM_UP:
        stages[0] = "warm-up"
    stages.append("outside")
    return stages


class StepTimes:
    """Tables of seconds with a column for each phase, a row for each step, and a last row for all other time."""

    def __init__(self, loop: TracedLoop, queue: GpuQueue) -> None:
        self._loop = loop
        self._step_count = loop.steps.count
        self._samples = _samples_by_step(loop)
        shape = (self._step_count + 1, len(PHASES))
        self._elapsed_s = np.zeros(shape)
        self._gpu_busy_s = np.zeros(shape)
        self._add_segments(queue)

    def to_steps(self) -> Steps:
        """Return the record's steps. In a trace every step is timed."""
        elapsed_s = self._elapsed_s[: self._step_count]
        phases = {}
        for phase in _sum_by_phase(elapsed_s):
            phases[phase] = array("f", elapsed_s[:, PHASES.index(phase)])
        return Steps(
            training=array("b", map(int, self._loop.steps.is_training)),
            samples=array("i", self._samples),
            seconds=array("f", elapsed_s.sum(axis=1)),
            timed=array("i", range(self._step_count)),
            phases=phases,
        )

    def to_spans(self) -> tuple[Span, ...]:
        """Return the record's spans: neighbouring rows of one stage, added up."""
        stages = find_stages(self._loop)
        row_starts_s = np.append(0.0, np.cumsum(self._elapsed_s.sum(axis=1)))
        max_rows = self._step_count // _MAX_SPANS + 1
        spans = []
        for rows in _group_rows(stages, max_rows):
            elapsed_s = self._elapsed_s[rows]
            if not elapsed_s.any():
                continue
            samples_by_step = self._samples[rows]  # empty for the row outside steps
            span = Span(
                stage=stages[rows.start],
                start_s=float(row_starts_s[rows.start]),
                seconds=float(elapsed_s.sum()),
                steps=len(samples_by_step),
                samples=sum(count for count in samples_by_step if count != _UNKNOWN_SAMPLES),
                sampled=_sum_by_phase(elapsed_s),
                busy=_sum_by_phase(self._gpu_busy_s[rows]),
            )
            spans.append(span)
        return tuple(spans)

    def _add_segments(self, queue: GpuQueue) -> None:
        """Move each of the host's segments to the GPU's clock, and add it to its step and phase."""
        loop = self._loop
        host_edges_s = loop.phases.edges_s
        gpu_edges_s = np.minimum(queue.completion_times_s(host_edges_s), loop.end_s)
        gpu_edges_s[0] = loop.start_s
        computing_s = queue.computing.seconds_between(gpu_edges_s)
        occupied_s = queue.occupied.seconds_between(gpu_edges_s)
        communicating_s = np.maximum(0.0, occupied_s - computing_s)
        own_s = np.maximum(0.0, np.diff(gpu_edges_s) - communicating_s)

        rows = loop.steps.index_at(midpoints(host_edges_s))  # -1 and the number of steps both index the last row
        columns = loop.phases.indices
        np.add.at(self._elapsed_s, (rows, columns), own_s)
        np.add.at(self._gpu_busy_s, (rows, columns), computing_s)
        np.add.at(self._elapsed_s[:, _COMMUNICATION], rows, communicating_s)
        np.add.at(self._gpu_busy_s[:, _COMMUNICATION], rows, communicating_s)
        self._gpu_busy_s[:, _TRANSFER] = 0.0  # a copy is not a kernel


def _samples_by_step(loop: TracedLoop) -> list[int]:
    """Return the batch size of each step's first layer."""
    thread = loop.index.training_thread
    layers = sorted(event for event in loop.trace.operators if event.batch_size and event.thread == thread)
    step_indices = loop.steps.index_at([layer.start_s for layer in layers])
    batch_sizes: dict[int, int | None] = {}
    for layer, step in zip(layers, step_indices):
        batch_sizes.setdefault(step, layer.batch_size)
    return [batch_sizes.get(step) or _UNKNOWN_SAMPLES for step in range(loop.steps.count)]


def _group_rows(stages: list[Stage], max_rows: int) -> list[slice]:
    """Cut the rows into runs that each have one stage and at most `max_rows` rows."""
    groups = []
    first = 0
    for row, stage in enumerate(stages):
        if stage != stages[first] or row - first == max_rows:
            groups.append(slice(first, row))
            first = row
    groups.append(slice(first, len(stages)))
    return groups


def _sum_by_phase(table_s: Times) -> dict[str, float]:
    """Return the total of each phase that occurs in these rows."""
    totals_s = table_s.sum(axis=0)
    return {phase: float(seconds) for phase, seconds in zip(PHASES, totals_s) if seconds > _ROUNDING_S}
