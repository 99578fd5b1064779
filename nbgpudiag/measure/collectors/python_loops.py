"""The user's loops within a step: suspected from stack samples, and then counted in one step."""

from __future__ import annotations

from dataclasses import replace
from threading import get_ident
from types import FrameType
from typing import Any

import torch

from nbgpudiag.measure.collectors.collector import Collector, add_overhead
from nbgpudiag.measure.hooks.install import RUN_BACKWARD
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.measure.model import dynamo
from nbgpudiag.measure.model.inner_loops import InnerLoops
from nbgpudiag.measure.model.operations import OperationCounter
from nbgpudiag.measure.timing.bursts import BURST_STEPS, FIRST_STEPS
from nbgpudiag.measure.timing.phase_tracker import BACKWARD, DATA
from nbgpudiag.record.model import PythonLoop, Record
from nbgpudiag.runtime import function_modes, user_code
from nbgpudiag.runtime.guard import guarded, skipped

# The stack samples inside inner loops after which a step is counted. A further one is counted only if no loop was
# found, since a loop may be missing from some steps, or begin later.
SAMPLES_BEFORE_COUNT = (4, 40)
MIN_SAMPLE_SHARE = 0.04  # with its backward pass, a loop with less would still cost too little to be reported
MAX_STEPS_WAITED = 40  # for a step that can be counted; the user's own torch function mode may never end


class PythonLoopCollector(Collector):
    """Fills `Record.python_loops`. It hears of steps only from a suspicion until the counted step has ended."""

    loss = "Loops within a step were not counted"

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(measurement)
        self._inner_loops = InnerLoops()
        self._found: tuple[PythonLoop, ...] = ()
        self._thresholds = list(SAMPLES_BEFORE_COUNT)
        self._samples = 0
        self._samples_in_loops = 0
        self._steps_waited = 0
        self._counter: OperationCounter | None = None
        self._is_counting = False  # the step under way
        self._cost_s = 0.0
        self._thread = get_ident()
        self._dynamo_log: dynamo.DynamoLog | None = None
        self._guarded_advance = guarded(self._advance, self._on_error)

    def start(self) -> None:
        if self.measurement.options.counts_operations:
            self._dynamo_log = dynamo.DynamoLog()
            self.measurement.lines.on_stack = self._on_stack

    def inspect(self, subject: Any, frame: FrameType) -> None:
        if not isinstance(subject, torch.nn.Module):
            self._inner_loops.note_backward(frame)

    def stop(self) -> None:
        self._thresholds.clear()
        self._stop_listening()
        if self._counter:
            self._counter.finish()

    def after_fork(self) -> None:
        self.stop()

    def contribute(self, record: Record) -> Record:
        return add_overhead(replace(record, python_loops=self._found), self._cost_s)

    def _on_stack(self, leaf: FrameType | None, state: str) -> None:
        """Runs in the signal handler, or else on the watching thread."""
        step = self.measurement.dispatcher.boundaries.step
        if not self._thresholds or not step or not step.built_graph:
            return
        self._samples += 1
        if state == BACKWARD:
            self._learn_from_backward(leaf)
            return
        if state == DATA or not self._inner_loops.is_in_one(leaf):
            return
        self._samples_in_loops += 1
        if self._samples_in_loops >= max(self._thresholds[0], MIN_SAMPLE_SHARE * self._samples):
            del self._thresholds[0]
            self._steps_waited = 0
            self.measurement.lines.on_stack = None
            self.measurement.counter.on_step = self._on_step

    def _learn_from_backward(self, leaf: FrameType | None) -> None:
        """A cell's second training loop looks like an inner one, until a backward pass is seen in it."""
        calls = [frame for frame in user_code.stack(leaf) if frame.f_code.co_name == RUN_BACKWARD]
        if calls and self._inner_loops.note_backward(calls[-1]):  # hooks and checkpoints run the user's code below it
            self._samples_in_loops = 0

    @skipped
    def _on_step(self, training: bool, samples: int) -> None:
        __tracebackhide__ = True
        self._guarded_advance(training, samples)
        if self.measurement.options.on_step:
            self.measurement.options.on_step(training, samples)

    def _advance(self, training: bool, samples: int) -> None:
        """A step has ended: finish its count, or else see whether the next one can be counted."""
        if self._counter and self._is_counting:
            self._finish_count(self._counter, training, samples)
            return
        self._steps_waited += 1
        # Compiled code would be compiled again for the mode, and `stop` could not take it off another thread.
        if self._may_run_compiled_code() or get_ident() != self._thread or self._steps_waited > MAX_STEPS_WAITED:
            self._stop_listening()
        elif training and self._next_step_stands_alone() and not function_modes.any_is_active():
            self._counter = OperationCounter(self._is_loading, self._on_error)
            self._is_counting = True
            self._counter.start()

    def _may_run_compiled_code(self) -> bool:
        """Code that an earlier cell compiled is noticed by the counter itself, once a step enters it."""
        return dynamo.may_be_inside_compiled_code() or bool(self._dynamo_log and self._dynamo_log.new_compiles())

    def _next_step_stands_alone(self) -> bool:
        """Counting slows a step, so it avoids a burst, whose steps stand for many others. Some loops time all steps."""
        is_timed = self.measurement.tracker.marks is not None
        is_one_of_many = self.measurement.counter.steps < FIRST_STEPS and self.measurement.bursts.is_cheap("training")
        return not is_timed or is_one_of_many or self._steps_waited > BURST_STEPS + 1

    def _finish_count(self, counter: OperationCounter, training: bool, samples: int) -> None:
        self._is_counting = False
        counter.finish(within_loop=True)
        self._cost_s += counter.cost_s
        self._stop_listening()
        if counter.met_compiled_code:
            self._thresholds.clear()
        elif training:
            self._found = self._inner_loops.describe(counter.tree, samples, counter.is_complete)
        if not self._found and self._thresholds:
            self.measurement.lines.on_stack = self._on_stack

    def _is_loading(self) -> bool:
        return self.measurement.tracker.state == DATA

    def _stop_listening(self) -> None:
        self.measurement.lines.on_stack = None
        self.measurement.counter.on_step = self.measurement.options.on_step

    def _on_error(self, error: Exception) -> None:
        self._thresholds.clear()
        self._stop_listening()
        self.note_failure(error)
        if self._counter:
            self._counter.finish(within_loop=True)
