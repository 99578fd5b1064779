"""The work in the autograd graph of one early step, by which mixed precision is judged."""

from __future__ import annotations

from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from nbgpudiag.measure.collectors.collector import Collector
from nbgpudiag.measure.data import batches
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.measure.model.graph_survey import GraphSurvey
from nbgpudiag.record.model import Record
from nbgpudiag.runtime import passive


class GraphWorkCollector(Collector):
    """Fills `Record.graph_work` from the first step that trains on a GPU, which is part of the warm-up."""

    loss = "The share of matrix work is unknown"

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(measurement)
        self._survey = GraphSurvey()
        self._surveyed_step: int | None = None

    def inspect(self, subject: Any, frame: FrameType) -> None:
        step = self.measurement.counter.steps
        is_wanted = self.measurement.options.counts_operations and self._surveyed_step in (None, step)
        if not is_wanted or isinstance(subject, torch.nn.Module):
            return
        with batches.without_subclass_code():
            losses = [loss for loss in batches.tensors(subject) if passive.attribute(loss, "is_cuda")]
            if roots := [node for loss in losses if (node := passive.attribute(loss, "grad_fn"))]:
                self._surveyed_step = step
                self._add(roots)

    def contribute(self, record: Record) -> Record:
        return replace(record, graph_work=self._survey.result())

    def _add(self, roots: list[Any]) -> None:
        try:
            self._survey.add(roots)
        except RuntimeError:  # part of the graph was freed, which the user's backward pass is about to report
            self._survey = GraphSurvey()
