"""The user's model, and what is observed of their variables and debug flags."""

from __future__ import annotations

from dataclasses import replace
from types import FrameType
from typing import Any

from nbgpudiag.measure.collectors.collector import Collector
from nbgpudiag.record.model import Record


class ModelCollector(Collector):
    """Fills `Record.model` and `Record.clues`."""

    loss = "The model is not described"

    def inspect(self, subject: Any, frame: FrameType) -> None:
        self.measurement.inspector.inspect(subject, frame)

    def contribute(self, record: Record) -> Record:
        inspector = self.measurement.inspector
        return replace(record, model=inspector.model, clues=tuple(inspector.clues.copy().values()))
