"""Activation checkpointing: the backward pass recomputes activations, so that the forward pass need not keep them."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint

from nbgpudiag.diagnose.predict import smaller_step_helps
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report
from nbgpudiag.runtime.module_tree import count_parameters, submodules
from nbgpudiag.sandbox.effects.scope import refuse
from nbgpudiag.whatif import recompute
from nbgpudiag.whatif.changes.base import Button, Setup, Switch
from nbgpudiag.whatif.source_edit import Code, Snippet, Sources

NO_BLOCKS = (
    "The model has no ModuleList or Sequential of blocks to recompute. Call torch.utils.checkpoint.checkpoint in "
    "its forward method, and try that with edit={...}."
)
NOT_IN_USE = "The cell uses no activation checkpointing, so there is none to turn off."
NO_MODEL = "No variable of yours was found that holds the model."
_BY_HAND = "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)  # for each x = block(x) in forward"
_CHECKPOINT: Any = torch.utils.checkpoint
# What `checkpoint` calls unless it is reentrant. Users import `checkpoint` by name, so it cannot be replaced itself.
_GENERATORS = ("_checkpoint_without_reentrant_generator_impl", "_checkpoint_without_reentrant_generator")


class Checkpointing(Switch):
    key = "checkpointing"
    noun = "checkpointing"
    modelled = False
    caution_when_on = "Checkpointing makes a step about a third slower, and updates batch statistics twice."

    def remedy(self, report: Report) -> Button | None:
        return Button("Checkpointing", True, position=20) if smaller_step_helps(report.record) else None

    def apply(self, value: bool, setup: Setup) -> None:
        uses = _count_uses(setup, skips=not value)
        if value:
            _turn_on_in_first_call(setup)

        def check_is_used() -> None:
            if not uses and torch.is_grad_enabled():
                refuse(NO_BLOCKS if value else NOT_IN_USE)

        setup.after_first_step.append(check_is_used)

    def code(self, value: bool, sources: Sources) -> Code:
        if not value:
            call = sources.latest_call("gradient_checkpointing_enable")
            if call is None:
                return [Snippet("x = block(x)  # for each x = checkpoint(block, x, ...)")]
            method = call.document.segment(call.node.func).removesuffix("enable")
            return [call.document.replacing(call.node, f"{method}disable()")]
        modules = sources.facts.modules
        name = max(modules, key=lambda name: _likeness(modules[name], name, sources), default=None)
        lines = recompute.as_code(modules[name], name) if name else None
        if not name or not lines:
            return [Snippet(_BY_HAND, reason=NO_MODEL)]
        return [sources.once_defined(name, lines)]

    def watch(self, value: bool, setup: Setup) -> Callable[[Record], bool]:
        uses = _count_uses(setup, skips=False)
        return lambda record: bool(uses) == value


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


def _count_uses(setup: Setup, *, skips: bool) -> list[None]:
    """Return a list that is filled once a checkpoint is made. If it `skips` them, their functions just run."""
    uses: list[None] = []
    name = next(name for name in _GENERATORS if hasattr(_CHECKPOINT, name))
    generator = getattr(_CHECKPOINT, name)
    apply = _CHECKPOINT.CheckpointFunction.apply

    def around(*args: Any, **kwargs: Any) -> Iterator[None]:
        uses[:] = [None]
        return _around_nothing() if skips else generator(*args, **kwargs)

    def reentrant(function: Callable[..., Any], preserves_random_state: bool, *args: Any) -> Any:
        uses[:] = [None]
        return function(*args) if skips else apply(function, preserves_random_state, *args)

    setup.replace(_CHECKPOINT, name, around)
    setup.replace(_CHECKPOINT.CheckpointFunction, "apply", reentrant)
    return uses
