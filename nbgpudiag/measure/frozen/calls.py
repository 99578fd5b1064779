"""The calls of frozen modules in a few training steps, and what they add up to."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import torch

from nbgpudiag.measure.frozen import weights
from nbgpudiag.measure.frozen.origins import Batch, Origin, Result
from nbgpudiag.measure.frozen.tables import Table
from nbgpudiag.measure.timing.cuda_events import Stopwatch
from nbgpudiag.record.frozen import FrozenPart, FrozenWork
from nbgpudiag.runtime import module_tree, user_code


class ModuleName(NamedTuple):
    """What identifies a module in a run and in its reruns, as in `FrozenPart`."""

    name: str
    ordinal: int


class ModuleNames:
    """Names modules in the order in which they are first called."""

    def __init__(self) -> None:
        self._names: dict[int, ModuleName] = {}
        self._counts: Counter[str] = Counter()

    def of(self, module: torch.nn.Module) -> ModuleName:
        if id(module) not in self._names:
            name = type(module).__name__
            self._names[id(module)] = ModuleName(name, self._counts[name])
            self._counts[name] += 1
        return self._names[id(module)]


@dataclass(eq=False)
class FrozenCall:
    """One call of a frozen module."""

    module: weakref.ref[Any]
    name: ModuleName
    inputs: Origin
    result: Result
    line: user_code.Line | None
    stopwatch: Stopwatch
    follows_a_draw: bool  # Python has drawn a random number since the batch came, and may have acted on it
    draws: bool = False  # the call itself drew a random number
    builds_graph: bool = False  # one of its outputs requires a gradient
    by_sample: bool = True  # each of its outputs has a row for each sample


Step = list[FrozenCall]


class Conclusion(NamedTuple):
    """The frozen work of a step, and what it rests on."""

    work: FrozenWork
    batch: Batch  # the last one that was traced
    leaves: frozenset[int]  # the positions in its batches of the tensors that the work depends on
    versions: weights.WeightVersions
    tables: Sequence[Table] = ()  # from which a loop with no loader takes those tensors


def conclude(steps: list[Step], changed: set[ModuleName], trained: weights.TrainedWeights) -> Conclusion | None:
    """Sum up the calls that were alike in all steps. The GPU must have finished them. `changed` modules train."""
    names = _steady_modules(steps, changed)
    steps = [[call for call in step if call.name in names] for step in steps]
    calls = steps[-1]
    modules = [module for call in calls if (module := call.module()) is not None]
    parameters = module_tree.count_elements(weights.parameters_of(modules))
    batch = calls[0].inputs.batch if calls else None
    if batch is None or not parameters:
        return None
    results = {call.result for call in calls}
    if not any(result.feeds_trained for result in results) and trained.has_twin(modules):
        return None

    read_bytes: dict[int, int] = {}
    last = set()
    for call in calls:
        others = [given for reader, given in call.result.readers.items() if reader not in results]
        for given in others:
            read_bytes |= given
        if others or not call.result.readers:
            last.add(call.name)
    counts = Counter(call.name for call in calls)
    work = FrozenWork(
        parts=tuple(FrozenPart(*name, count, name in last) for name, count in counts.items()),
        seconds=median(sum(call.stopwatch.seconds for call in step) for step in steps),
        parameters=parameters,
        sample_bytes=sum(read_bytes.values()) // batch.samples,
        location=user_code.location(max(calls, key=lambda call: call.stopwatch.seconds).line),
        training_layers=tuple(sorted(set().union(*map(weights.training_layers, modules)))),
        by_sample=all(call.by_sample for call in calls if call.name in last),
        has_hooks=any(map(weights.has_forward_hooks, modules)),
    )
    leaves = frozenset().union(*(call.inputs.leaves for call in calls))
    return Conclusion(work, batch, leaves, weights.WeightVersions(modules))


def _steady_modules(steps: list[Step], changed: set[ModuleName]) -> set[ModuleName]:
    """The modules whose every call follows from the batch alone. A perceptual loss fails with one of its two."""
    by_name: dict[ModuleName, list[Step]] = defaultdict(lambda: [[] for _ in steps])
    for index, step in enumerate(steps):
        for call in step:
            by_name[call.name][index].append(call)
    steady = {name for name, own in by_name.items() if name not in changed and _is_steady(own)}
    makers = {call.result: call.name for step in steps for call in step}
    while unsteady := {name for name in steady if not _makers(by_name[name], makers) <= steady}:
        steady -= unsteady
    return steady


def _makers(steps: Iterable[Step], makers: dict[Result, ModuleName]) -> set[ModuleName | None]:
    """The frozen modules whose results these calls were given."""
    return {makers.get(result) for step in steps for call in step for result in call.inputs.results}


def _is_steady(steps: list[Step]) -> bool:
    """Judge one module by its calls in each step."""
    calls = [call for step in steps for call in step]
    if len({tuple(call.inputs.recipe for call in step) for step in steps}) > 1:
        return False
    if any(call.builds_graph or not call.inputs.batch for call in calls):
        return False
    if all(any(call.follows_a_draw for call in step) for step in steps):
        return False
    module = calls[0].module()
    if module is None:
        return False
    training_layers = weights.training_layers(module)
    if training_layers and not module_tree.count_parameters(module):  # such as the dropout before a head
        return False
    if not any(call.draws for call in calls):
        return True
    return "Dropout" in training_layers and not weights.has_transforms(module)
