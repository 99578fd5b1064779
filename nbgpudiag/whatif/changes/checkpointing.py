"""Activation checkpointing: the backward pass recomputes activations, so that the forward pass need not keep them."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from nbgpudiag.diagnose import recomputing
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.memory_cause import smaller_step_helps
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.units import size
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.runtime import checkpoints
from nbgpudiag.runtime.module_tree import count_parameters, submodules
from nbgpudiag.sandbox.effects.scope import refuse
from nbgpudiag.whatif import recompute
from nbgpudiag.whatif.changes.base import Button, Changes, Setup, Switch
from nbgpudiag.whatif.checkpoint_calls import without_checkpoints
from nbgpudiag.whatif.editing.model_lines import NO_MODEL
from nbgpudiag.whatif.source_edit import Code, Snippet, Sources
from nbgpudiag.whatif.step_model import StepModel

NO_BLOCKS = (
    "The model has no ModuleList or Sequential of blocks to recompute. Call torch.utils.checkpoint.checkpoint in "
    "its forward method, and try that with edit={...}."
)
NOT_IN_USE = "The cell uses no activation checkpointing, so there is none to turn off."
_BY_HAND = "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)  # for each x = block(x) in forward"
_BY_HAND_OFF = "x = block(x)  # for each x = checkpoint(block, x, ...)"


class Checkpointing(Switch):
    key = "checkpointing"
    noun = "checkpointing"
    caution_when_on = "Checkpointing makes a step about a third slower, and updates batch statistics twice."

    def offer(self, report: Report) -> Button | None:
        if report.record.recomputation is None:
            return None
        return Button("No checkpointing", False, position=75, answers=(FindingKind.NEEDLESS_CHECKPOINTING,))

    def detail(self, value: bool, record: Record) -> str:
        return f"{size(record.recomputation.saved_bytes)} more memory" if record.recomputation and not value else ""

    def obstacle(self, value: bool, record: Record, changes: Changes) -> str | None:
        """Together with another change, such as a smaller batch, the activations may fit after all."""
        free_bytes = recomputing.free_bytes(record)
        if value or len(changes) > 1 or record.recomputation is None or free_bytes is None:
            return None
        if record.recomputation.saved_bytes <= free_bytes:
            return None
        return (
            f"Keeping the activations would take {size(record.recomputation.saved_bytes)} more, and only "
            f"{size(free_bytes)} is free. Try it together with a smaller batch_size, or with amp."
        )

    def step_growth(self, value: bool, record: Record) -> float:
        """The step gets shorter, but the rerun needs room for all of its activations."""
        if value or record.recomputation is None or not (record.memory and record.memory.batch_bytes):
            return 1.0
        return 1 + record.recomputation.saved_bytes / record.memory.batch_bytes

    def predict(self, value: bool, step: StepModel, record: Record) -> StepModel | None:
        """Recomputing is a part of the launching as it is of the kernels."""
        if value or record.recomputation is None:
            return None
        left = 1 - recomputing.share_of_computing(Context(record))
        return replace(step, kernels_s=step.kernels_s * left, launching_s=step.launching_s * left)

    def remedy(self, report: Report) -> Button | None:
        return Button("Checkpointing", True, position=20) if smaller_step_helps(report.record) else None

    def apply(self, value: bool, setup: Setup) -> None:
        calls = _CheckpointCalls(setup, skips=not value)
        if value:
            _turn_on_in_first_call(setup)

        def check_is_used() -> None:
            if not calls.were_made and torch.is_grad_enabled():
                refuse(NO_BLOCKS if value else NOT_IN_USE)

        setup.after_first_step.append(check_is_used)

    def code(self, value: bool, sources: Sources) -> Code:
        if not value:
            return without_checkpoints(sources) or [Snippet(_BY_HAND_OFF)]
        modules = sources.facts.modules
        name = max(modules, key=lambda name: _likeness(modules[name], name, sources), default=None)
        lines = recompute.as_code(modules[name], name) if name else None
        if not name or not lines:
            return [Snippet(_BY_HAND, reason=NO_MODEL)]
        return [sources.once_defined(name, lines)]

    def watch(self, value: bool, setup: Setup) -> Callable[[Record], bool]:
        calls = _CheckpointCalls(setup, skips=False)
        return lambda record: calls.were_made == value


def _likeness(module: torch.nn.Module, name: str, sources: Sources) -> tuple[bool, bool, int]:
    """The signs that a variable holds the model that was trained, the strongest first."""
    parameters = count_parameters(module)
    is_named = re.search(rf"\b{name}\b", sources.facts.source) is not None
    return parameters == sources.record.model.parameters, is_named, parameters


def _turn_on_in_first_call(setup: Setup) -> None:
    """The cell may make its model itself, so each outermost module is altered when it is first called."""
    seen: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
    original: Any = torch.nn.Module._call_impl

    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module not in seen:
            seen.update(submodules(module))
            recompute.turn_on(module)
        return original(module, *args, **kwargs)

    setup.replace(torch.nn.Module, "_call_impl", call)


def _around_nothing() -> Iterator[None]:
    """A generator, since `checkpoint` throws its function's errors into it."""
    yield


class _CheckpointCalls:
    """Notes whether a rerun makes any checkpoint. If it `skips` them, their functions just run."""

    def __init__(self, setup: Setup, *, skips: bool) -> None:
        self.were_made = False
        generator = getattr(*checkpoints.NON_REENTRANT)
        apply = getattr(*checkpoints.REENTRANT)

        def around(*args: Any, **kwargs: Any) -> Iterator[None]:
            self.were_made = True
            return _around_nothing() if skips else generator(*args, **kwargs)

        def reentrant(function: Callable[..., Any], preserves_random_state: bool, *args: Any) -> Any:
            self.were_made = True
            return function(*args) if skips else apply(function, preserves_random_state, *args)

        setup.replace(*checkpoints.NON_REENTRANT, around)
        setup.replace(*checkpoints.REENTRANT, reentrant)
