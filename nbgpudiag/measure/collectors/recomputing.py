"""Activation checkpointing: the time of its recomputations and the memory that it saves, from a few passes.

A pass is a forward pass that makes checkpoints, with the backward pass that recomputes them.
"""

from __future__ import annotations

import math
import re
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch

from nbgpudiag.measure.collectors.collector import Collector, add_overhead
from nbgpudiag.measure.data import batches
from nbgpudiag.measure.gradients.recomputed_pass import RecomputedPass, saved_for, storage_sizes
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.measure.steps.dispatch import RAISED
from nbgpudiag.measure.steps.module_call import Args, Kwargs
from nbgpudiag.record.model import Location, Recomputation, Record
from nbgpudiag.runtime import checkpoints, guard, module_tree, passive, user_code

FIRST_PASSES = 6  # are all measured: one of warm-up, and enough for a median
LARGER = 1.1  # times the largest input so far: a later pass is measured too, since its batch needs more memory
MAX_LINES = 16  # that make checkpoints; a model has one or two
MEASURING_S = 100e-6  # one recomputation: two events, and two readings of the allocator
_MAKES_ONE = r"\bcheckpoint(_sequential)?\("
_TURNS_IT_ON = (
    r"(gradient|activation)_checkpointing(_enable\(|\s*=(?!\s*False))|checkpoint_wrapper\(|set_grad_checkpointing\("
    r"|apply_activation_checkpointing\(|prepare_model_for_kbit_training\(|memory_efficient\s*=\s*True"
)


class RecomputationCollector(Collector):
    """Fills `Record.recomputation`. Its probes are inside `torch.utils.checkpoint`, so other loops pay nothing."""

    loss = "Activation checkpointing was not measured"

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(measurement)
        self._passes = 0
        self._input_elements = 0  # of all passes
        self._largest_input = 0  # of a measured pass
        self._first_steps: set[int] = set()  # in which the first passes were made
        self._was_recomputed = True  # so the next checkpoint begins a pass
        self._current: RecomputedPass | None = None  # None in a pass that is not measured
        self._unread: list[RecomputedPass] = []
        self._rates: list[float] = []  # seconds for each element of a pass's input
        self._saved_bytes: int | None = 0
        self._checkpoints = 0
        self._recomputing: list[Args] = []  # the arguments of the non-reentrant recomputations under way
        self._weights: set[int] = set()  # the addresses of their storages, on the CPU
        self._called_at: dict[Location, None] = {}
        self._enabled_at: Location | None = None
        self._cost_s = 0.0

    def prepare(self) -> None:
        self._watch(checkpoints.NON_REENTRANT, self._before_checkpoint)
        self._watch(checkpoints.REENTRANT, self._before_checkpoint)
        self._watch(checkpoints.RECOMPUTATION_BEGINS, self._before_recomputation)
        self._watch(checkpoints.RECOMPUTATION_ENDS, self._after_recomputation)
        self._watch(checkpoints.REENTRANT_BACKWARD, self._before_reentrant_backward)
        self.measurement.between_steps.append(self._guard(self._read_finished))

    def inspect(self, subject: Any, frame: FrameType) -> None:
        is_needed = 0 < self._passes < FIRST_PASSES and self.measurement.tracker.gpu_index is None
        if is_needed and passive.is_a(subject, torch.nn.Module):
            self._guard(self._note_weights)(module_tree.find_whole_model(subject, frame))

    def finish(self) -> None:
        self._end_pass()
        self._read_finished()

    def contribute(self, record: Record) -> Record:
        record = add_overhead(record, self._cost_s)
        if not self._rates or not self._saved_bytes:
            return record
        passes_a_step = min(self._passes, FIRST_PASSES) / len(self._first_steps)
        pass_s = statistics.median(self._rates) * self._input_elements / self._passes
        recomputation = Recomputation(
            step_s=pass_s * passes_a_step,
            saved_bytes=self._saved_bytes,
            checkpoints=self._checkpoints,
            called_at=tuple(self._called_at.copy()),
            enabled_at=self._enabled_at,
        )
        return replace(record, recomputation=recomputation)

    def _watch(self, point: tuple[Any, str], before: Callable[[Args, Kwargs], None]) -> None:
        self.measurement.probes.factory.wrap(*point, self._guard(before))

    def _guard(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return guard.guarded(function, self._on_error)

    def _note_weights(self, model: torch.nn.Module) -> None:
        self._weights.update(storage_sizes(module_tree.parameters(model)))

    def _before_checkpoint(self, args: Args, _: Kwargs) -> None:
        is_of_interest = self._was_recomputed or self._passes == 1
        if not is_of_interest or not torch.is_grad_enabled() or checkpoints.in_backward_pass() or guard.is_tracing():
            return
        if self._was_recomputed:
            self._begin_pass(args[1:])
        if self._passes == 1 and len(self._called_at) < MAX_LINES:
            self._note_line(user_code.locate(sys._getframe()))

    def _note_line(self, line: Location | None) -> None:
        if line is None or line in self._called_at:
            return
        if not self._called_at and not re.search(_MAKES_ONE, line.source):
            self._enabled_at = user_code.search(_TURNS_IT_ON, [line.file])
        self._called_at[line] = None

    def _begin_pass(self, inputs: Args) -> None:
        self._end_pass()
        self._was_recomputed = False
        elements = max(1, sum(math.prod(batches.shape_of(tensor) or ()) for tensor in batches.tensors(inputs)))
        is_first = self._passes < FIRST_PASSES
        if is_first:
            self._first_steps.add(self.measurement.counter.steps)
        self._passes += 1
        self._input_elements += elements
        if self._passes > 1 and (is_first or elements > LARGER * self._largest_input):
            self._largest_input = max(self._largest_input, elements)
            self._current = RecomputedPass(elements, self.measurement.tracker.gpu_index, self.measurement.clock.now)

    def _end_pass(self) -> None:
        ended = self._current
        self._current = None
        if ended is None or not ended.checkpoints:
            return
        self._unread.append(ended)
        self._checkpoints = max(self._checkpoints, ended.checkpoints)
        self._cost_s += MEASURING_S * ended.checkpoints
        if ended.saved_bytes is None or self._saved_bytes is None:
            self._saved_bytes = None
        else:
            self._saved_bytes = max(self._saved_bytes, ended.saved_bytes)

    def _read_finished(self) -> None:
        for measured in list(self._unread):
            seconds = measured.timer.read()
            if seconds is not None:
                self._unread.remove(measured)
                self._rates.append(seconds / measured.input_elements)

    # These run on autograd's thread, while the training thread waits for it.

    def _before_recomputation(self, args: Args, _: Kwargs) -> None:
        self._was_recomputed = True
        if self._current:
            self._recomputing.append(args[1:])
            self._current.begin()

    def _after_recomputation(self, *_: Any) -> None:
        if self._current and self._recomputing:
            self._current.end(partial(checkpoints.recomputed_tensors, self._recomputing.pop()), self._weights)

    def _before_reentrant_backward(self, args: Args, _: Kwargs) -> None:
        self._was_recomputed = True
        measured = self._current
        if measured is None:
            return
        node = args[0]
        function = node.run_function

        def before(*_: Any) -> bool:
            node.run_function = function
            measured.begin()
            return True

        def after(_: bool, outputs: Any) -> None:
            measured.end(partial(saved_for, () if outputs is RAISED else outputs), self._weights)

        # The probe copies its function's attributes, and a partial has none that could run the user's code.
        node.run_function = self.measurement.probes.factory.around(
            partial(function), self._guard(before), self._guard(after)
        )

    def _on_error(self, error: Exception) -> None:
        self._current = None
        self._saved_bytes = None
        self.note_failure(error)
