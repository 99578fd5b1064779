"""How long the training loop is meant to go on."""

from __future__ import annotations

import sys
from dataclasses import replace
from types import FrameType
from typing import Any

from nbgpudiag.measure.collectors.collector import Collector
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.measure.plan.reader import Place, outermost_loop, read_plan, statements_around
from nbgpudiag.record.model import Record
from nbgpudiag.record.plan import Plan

_UNKNOWN = Plan()  # final: the loop is not read again


class PlanCollector(Collector):
    """Fills `Record.plan`."""

    loss = "The loop's length is unknown"

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(measurement)
        self._plan: Plan | None = None
        self._loop: Place | None = None
        self._outside: frozenset[Place] = frozenset()

    def start(self) -> None:
        self._outside = statements_around(sys._getframe())

    def inspect(self, subject: Any, frame: FrameType) -> None:
        is_backward = type(subject) is tuple
        if not is_backward or self._plan == _UNKNOWN:
            return
        if not self.measurement.attempt(self.loss, lambda: self._read(frame)):
            self._plan = _UNKNOWN

    def _read(self, frame: FrameType) -> None:
        loop = outermost_loop(frame, self._outside)
        if self._plan is None:
            self._loop = loop
            self._plan = read_plan(frame, self.measurement.loaders.lengths, self._outside)
        elif loop != self._loop:  # a second training has begun, which the plan left out
            self._plan = _UNKNOWN

    def contribute(self, record: Record) -> Record:
        return replace(record, plan=self._plan)
