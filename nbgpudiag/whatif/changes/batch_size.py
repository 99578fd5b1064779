"""Another batch size for the training DataLoader."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from nbgpudiag.diagnose.sizing import batch_size_of, larger_batch
from nbgpudiag.frameworks.framework import Arguments
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.units import number
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.whatif.changes.base import Button, Changes, LoaderCount, SearchState, Setup
from nbgpudiag.whatif.obstacles import Blocked, sized_sampler
from nbgpudiag.whatif.source_edit import Code, Snippet, Sources
from nbgpudiag.whatif.step_changes import batch_lengthens_a_loop, with_batch
from nbgpudiag.whatif.step_model import StepModel

TUNE_MOST_TIMES = 16  # Tune measures each size, so it can go further than the button does

# Relative differences between mean batch sizes. An epoch's short last batch blurs smaller ones.
CLEARLY_OTHER = 0.2
SAME = 0.02

_FIXED_COSTS = (FindingKind.LAUNCH_BOUND, FindingKind.PYTHON_LOOP)  # of a step, which a larger batch spreads


class BatchSize(LoaderCount):
    key = "batch_size"
    may_resize_batches = True
    alters_batches = True
    advice_on_memory = "Try a smaller batch."
    advice_on_error = "If the batch size is also in a variable, add variables={'NAME': value}."
    noun = "batch"
    least = 1
    opt_in = True

    def caution(self, value: int, record: Record) -> str:
        return "Another batch size changes the optimization: check the learning rate."

    def obstacle(self, value: int, record: Record, changes: Changes) -> str | None:
        if any(loader.unused for loader in record.loaders):
            return "The loop does not train on its batches, so a larger one would only seem faster. Fix that first."
        return None

    def blocked_by(self, value: int, workers_now: int) -> set[Blocked]:
        return {Blocked.RESIZING}

    def step_growth(self, value: int, record: Record) -> float:
        return value / (batch_size_of(record) or 1)

    def predict(self, value: int, step: StepModel, record: Record) -> StepModel | None:
        return with_batch(step, record, value / (self.current(record) or step.samples))

    def offer(self, report: Report) -> Button:
        value = larger_batch(report.record)
        useless = None
        if value is None:
            value = 2 * (self.current(report.record) or 1)
            useless = "A batch twice the size would not fit in the card's memory, or in the data set."
        answers = () if batch_lengthens_a_loop(report.record) else _FIXED_COSTS
        unadvised = (FindingKind.PYTHON_LOOP,)
        return Button("Larger batch", value, position=30, answers=answers, unadvised=unadvised, useless=useless)

    def candidates(self, search: SearchState) -> list[int]:
        now = self.current(search.record)
        largest = larger_batch(search.record, most_times=TUNE_MOST_TIMES)
        if not now or not largest:
            return []
        return [size for size in (largest, largest // 2, largest // 4) if size > now]

    def had_no_effect(self, value: int, record: Record, batch_before: float, batch_after: float) -> str | None:
        should_differ = value != self.current(record) and abs(value / batch_before - 1) > CLEARLY_OTHER
        if not should_differ or abs(batch_after / batch_before - 1) >= SAME:
            return None
        return (
            f"The batches stayed at {number(batch_after)} samples: the sampler fixed them when it was made, or they "
            "hold all of the data. Build the loader inside the cell from a variable, and try variables={'NAME': value}."
        )

    def apply(self, value: int, setup: Setup) -> None:
        setup.loaders.edits.append(partial(_resize, value))
        setup.loaders.repeat_short_passes = True

    def loader_arguments(self, value: int, sources: Sources) -> Arguments:
        return {} if _has_own_batch_sampler(sources) else super().loader_arguments(value, sources)

    def code(self, value: int, sources: Sources) -> Code:
        if not _has_own_batch_sampler(sources):
            return []
        sampler = sources.latest_call(r".*((Batch|Bucket).*Sampler|Batches).*")
        if sampler is None:
            return [Snippet(f"# batches of {value}")]
        return [sampler.edited({self.key: repr(value)}, positions={self.key: 1})]

    def watch(self, value: int, setup: Setup) -> Callable[[Record], bool]:
        setup.loaders.repeat_short_passes = True  # as for the change itself, so that there are steps to time
        return super().watch(value, setup)


def _resize(batch_size: int, loader: Any) -> None:
    attributes = vars(loader)  # DataLoader forbids setting these once it has been made
    if type(loader.batch_sampler).__module__.startswith(("torch.", "torchdata.")):
        attributes["batch_sampler"] = copy.copy(loader.batch_sampler)  # an evaluation loader may share it
    sized_sampler(loader).batch_size = batch_size
    if loader.batch_size is not None:
        attributes["batch_size"] = batch_size


def _has_own_batch_sampler(sources: Sources) -> bool:
    """Whether the user's DataLoader call passes a sampler that makes whole batches."""
    if sources.loader_call is None:
        return False
    samplers = [word for word in sources.loader_call.node.keywords if word.arg in ("batch_sampler", "sampler")]
    return any(re.search("[Bb]atch", ast.unparse(sampler)) for sampler in samplers)
