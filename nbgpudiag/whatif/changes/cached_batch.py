"""No loading at all: one batch is loaded, and then repeated."""

from __future__ import annotations

import copy
import weakref
from dataclasses import replace
from typing import Any

import torch

from nbgpudiag.measure.data.lengths import length_of
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.whatif.changes.base import (
    Button,
    Setup,
    Switch,
)
from nbgpudiag.whatif.changes.workers import NumWorkers, gains_without_workers, weak_fetcher
from nbgpudiag.whatif.loader_overrides import Loaders
from nbgpudiag.whatif.step_model import StepModel


class CachedBatch(Switch):
    """The first batch again and again, which bounds what any fix to the input can gain."""

    key = "cached_batch"
    training_only = True
    noun = "no loading"
    alters_batches = True
    needs_loader = True
    caution_when_on = "One batch is repeated: no fix in itself, but the most that any fix to the input can gain."

    def label(self, value: bool, record: Record) -> str:
        return self.noun if value else "loading"

    def caution(self, value: bool, record: Record) -> str | None:
        if value and _ignores_batches(record):
            return "The gain of dropping the unused loader. If you meant to train on its batches, fix that instead."
        return super().caution(value, record)

    def predict(self, value: bool, step: StepModel, record: Record) -> StepModel:
        if not value:
            return step
        if step.workers and step.best_case:  # the loop no longer queues behind them for a core
            share = step.running_share
            step = replace(step, launching_s=share * step.launching_s, host_s=share * step.host_s)
        return replace(step, making_s=0.0, waiting_s=0.0, pinning_s=0.0, workers=0)

    def offer(self, report: Report) -> Button:
        answers = []
        if _ignores_batches(report.record):
            answers.append(FindingKind.UNUSED_BATCH)
        if _has_too_many_workers(report) and not gains_without_workers(report.record):
            answers.append(FindingKind.CPU_LIMIT)
        return Button("No loading", True, position=70, answers=tuple(answers), unadvised=tuple(answers))

    def apply(self, value: bool, setup: Setup) -> None:
        if not value:
            return
        recorded = main_loader(setup.record)
        setup.loaders.override(NumWorkers.key, 0)
        setup.loaders.rows_read = None  # one batch is read, so the unread rows are left for other reruns
        first_batches = _FirstBatches(setup.loaders, recorded.batches if recorded else 0)
        setup.loaders.on_start.append(first_batches.repeat)


def _ignores_batches(record: Record) -> bool:
    loader = main_loader(record)
    return bool(loader and loader.unused)


def _has_too_many_workers(report: Report) -> bool:
    commands = [finding.command or "" for finding in report.findings if finding.id == FindingKind.CPU_LIMIT]
    return any(NumWorkers.key in command for command in commands)


class _FirstBatches:
    """Each loader's first batch, which is loaded once for all epochs."""

    def __init__(self, loaders: Loaders, recorded_batches: int) -> None:
        self._drawn = loaders.drawn
        self._recorded_batches = recorded_batches
        self._batches: weakref.WeakKeyDictionary[Any, tuple[Any, list[Any]]] = weakref.WeakKeyDictionary()

    def repeat(self, loader: Any, iterator: Any) -> None:
        """Make the iterator yield that batch for a whole epoch, or as long as the run if the length is unknown."""
        fetch = weak_fetcher(iterator)
        reference = weakref.ref(iterator)
        left = length_of(loader) or self._recorded_batches or 1

        def next_data() -> Any:
            nonlocal left
            if not left:
                raise StopIteration
            left -= 1
            if loader in self._batches:
                batch, rows = self._batches[loader]
                _draw_again(reference(), rows)
            else:
                earlier = len(self._drawn)
                batch = fetch()
                self._batches[loader] = batch, self._drawn[earlier:]
            return batch if isinstance(batch, torch.Tensor) else copy.copy(batch)  # loops pop their labels

        iterator._next_data = next_data


def _draw_again(iterator: Any, drawn: list[Any]) -> None:
    """The recorder counts a batch's samples by its indices. Its shape may give another count, as of a graph's nodes."""
    if drawn:
        iterator._sampler_iter = iter(drawn)
        iterator._next_index()
