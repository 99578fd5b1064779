"""Finding the models behind the modules that a step called, and naming their layers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from nbgpudiag.measure.layers.tracker import Tracker


class NamedModule(NamedTuple):
    """A module's place in its model."""

    name: str
    parent: str | None
    module: torch.nn.Module
    key: str | None  # under which its parent holds it; for a model, its variable if it has one


def name_modules(tracker: Tracker, namespace: dict[str, Any]) -> list[NamedModule]:
    """List the modules of each model that ran, with parents before children. A shared module is listed once."""
    held = {name: value for name, value in namespace.items() if issubclass(type(value), torch.nn.Module)}
    variables = [
        (name, _without_compiler(module))
        for name, module in (*held.items(), *tracker.variables.items())
        if not name.startswith("_")  # such as IPython's last results
    ]
    models = _find_models(tracker)
    named: list[NamedModule] = []
    seen: set[int] = set()
    for model in models:
        variable = next((name for name, module in variables if module is model and name != "self"), None)
        name = "" if len(models) == 1 else _unique_name(variable or type(model).__name__, named)
        named += _walk(NamedModule(name, None, model, variable), seen)
    return named


def _find_models(tracker: Tracker) -> list[torch.nn.Module]:
    """Return the largest module that holds each outermost one. A loop may call only a model's parts, as in Lightning.

    Only modules that the running code names are considered. A module without weights, such as a loss or a
    transform, is no model, unless there is no other.
    """
    at_hand = [_without_compiler(module) for module in tracker.variables.values()]
    called = [_without_compiler(tracker.modules[key]) for key, caller in tracker.callers.items() if caller is None]
    members = {id(module): set(map(id, module.modules())) for module in (*called, *at_hand)}
    largest_first = sorted((*called, *at_hand), key=lambda module: -len(members[id(module)]))
    holders = [next(holder for holder in largest_first if id(module) in members[id(holder)]) for module in called]
    models = list({id(holder): holder for holder in holders}.values())
    return [model for model in models if next(model.parameters(), None) is not None] or models


def _without_compiler(module: torch.nn.Module) -> torch.nn.Module:
    return module._orig_mod if type(module).__name__ == "OptimizedModule" else module  # type: ignore[return-value]


def _unique_name(name: str, named: list[NamedModule]) -> str:
    taken = {entry.name for entry in named}
    number = 1
    candidate = name
    while candidate in taken:
        number += 1
        candidate = f"{name}#{number}"
    return candidate


def _walk(entry: NamedModule, seen: set[int]) -> Iterator[NamedModule]:
    if id(entry.module) in seen:
        return
    seen.add(id(entry.module))
    yield entry
    for key, child in entry.module.named_children():
        name = f"{entry.name}.{key}" if entry.name else key
        yield from _walk(NamedModule(name, entry.name, child, key), seen)
