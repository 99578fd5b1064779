"""From a profiler's steps to the layers of a typical step."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch

from nbgpudiag.measure.layers import activations
from nbgpudiag.measure.layers.arithmetic import Arithmetic
from nbgpudiag.measure.layers.definitions import Definitions
from nbgpudiag.measure.layers.naming import NamedModule, name_modules
from nbgpudiag.measure.layers.profiler import LayerProfiler
from nbgpudiag.measure.layers.timeline import LOSS, OPTIMIZER, Owner, StepTimes, Stopwatch, Timeline
from nbgpudiag.measure.layers.tracker import Tracker, mark_cost_s
from nbgpudiag.record.layers import Layer, LayerProfile

K = TypeVar("K")

STALLED = 2.0  # times the median step. A longer one held something rare, such as saving or the start of an epoch
# Between real layers a mark costs more than in a tight loop, since the caches are cold and autograd calls its hooks
# from C++. No more than this many times that cost is deducted, so that noise cannot pass for it.
MOST_MARK_COST = 4.0


def summarize(
    profiler: LayerProfiler, arithmetic: list[Arithmetic], stopwatch: Stopwatch, namespace: dict[str, Any]
) -> LayerProfile:
    """Return the profile, without the figures that need the device's rates."""
    step_s = statistics.fmean(step.total_s for step in _usual_steps(profiler.whole))
    timed = _usual_steps(profiler.by_layer)
    seconds = _without_own_cost(timed, step_s, stopwatch)
    flops = mean(step.by_owner for step in arithmetic)
    saved_bytes = mean(step.activations.by_owner for step in profiler.counted)
    calls = mean(step.calls for step in profiler.counted)

    named = name_modules(profiler.tracker, namespace)
    tree = _Tree(named, profiler.tracker)
    forward_s = tree.add_up(seconds, "forward")
    backward_s = tree.add_up(seconds, "backward")
    recompute_s = tree.add_up(seconds, "recompute")
    layer_flops = tree.add_up(flops, "forward", "backward")
    layer_bytes = tree.add_up(saved_bytes, "backward")
    places = Definitions().locate(named)
    layers = tuple(
        Layer(
            name=name,
            kind=type(module).__name__,
            parent=parent,
            defined_at=places[name],
            calls=_whole_calls(calls.get(id(module), 0.0)),
            forward_s=forward_s[name],
            backward_s=backward_s[name],
            recompute_s=recompute_s[name],
            flops=round(layer_flops[name]),
            parameter_bytes=_parameter_bytes(module),
            activation_bytes=round(layer_bytes[name]) if activations.CAN_BE_READ else None,
            frozen=_is_frozen(module),
        )
        for name, parent, module, _ in named
    )

    outside = {owner: value for owner, value in seconds.items() if tree.layer_of(owner) is None}
    loss_s = sum(value for owner, value in outside.items() if _is_loss(owner, outside))
    optimizer_s = outside.get(OPTIMIZER, 0.0)
    return LayerProfile(
        layers=layers,
        step_s=step_s,
        steps=len(timed),
        loss_s=loss_s,
        optimizer_s=optimizer_s,
        other_s=max(0.0, sum(outside.values()) - loss_s - optimizer_s),
        device=str(stopwatch.device),
        flops=round(sum(flops.values())),
        uncounted=tuple(sorted({name for step in arithmetic for name in step.uncounted})),
    )


def mean(steps: Iterable[Mapping[K, float]]) -> dict[K, float]:
    """Return each key's mean over the steps. A step that lacks a key counts as zero."""
    listed = list(steps)
    totals: dict[K, float] = defaultdict(float)
    for step in listed:
        for key, value in step.items():
            totals[key] += value
    return {key: total / len(listed) for key, total in totals.items()}


class _Tree:
    """Knows the layer that each called module counts towards, and the layers above that."""

    def __init__(self, named: list[NamedModule], tracker: Tracker) -> None:
        self._named = named
        self._names = {id(entry.module): entry.name for entry in named}
        self._callers = tracker.callers

    def layer_of(self, owner: Owner) -> str | None:
        """A module that no model holds, such as one made within `forward`, counts towards its caller."""
        module_id = owner.module_id
        while module_id is not None and module_id not in self._names:
            module_id = self._callers[module_id]
        return None if module_id is None else self._names[module_id]

    def add_up(self, by_owner: Mapping[Owner, float], *parts: str) -> dict[str, float]:
        """Return each layer's sum for these parts of the step, with that of the layers below it."""
        totals = {entry.name: 0.0 for entry in self._named}
        for owner, value in by_owner.items():
            name = self.layer_of(owner)
            if name is not None and owner.part in parts:
                totals[name] += value
        for entry in reversed(self._named):
            if entry.parent is not None:
                totals[entry.parent] += totals[entry.name]
        return totals


def _usual_steps(timelines: list[Timeline]) -> list[StepTimes]:
    steps = [timeline.read() for timeline in timelines]
    longest_s = STALLED * statistics.median_low(step.total_s for step in steps)
    return [step for step in steps if step.total_s <= longest_s]


def _with_pauses_spread(steps: list[StepTimes]) -> dict[Owner, float]:
    """Return the mean times. Where the system paused the process, all layers share that, not only the one it hit."""
    alike: dict[tuple[Owner, int], list[float]] = defaultdict(list)  # by a module's pass and its number of marks
    for step in steps:
        for owner, seconds in step.seconds.items():
            if owner.module_id is not None:
                alike[owner, step.marks[owner]].append(seconds)
    unpaused_s: dict[Owner, float] = defaultdict(float)
    for (owner, _), times in alike.items():
        usual_s = statistics.median_low(times)
        unpaused_s[owner] += sum(usual_s if seconds > STALLED * usual_s else seconds for seconds in times)

    means = mean(step.seconds for step in steps)
    if total_s := sum(unpaused_s.values()):
        layers_s = sum(means[owner] for owner in unpaused_s)
        means.update({owner: layers_s * seconds / total_s for owner, seconds in unpaused_s.items()})
    return means


def _without_own_cost(steps: list[StepTimes], step_s: float, stopwatch: Stopwatch) -> dict[Owner, float]:
    """Deduct from each interval what a mark costs. A GPU that has work queued meanwhile loses nothing by it."""
    seconds = _with_pauses_spread(steps)
    marks = mean(step.marks for step in steps)
    least_s = mark_cost_s(stopwatch)
    seen_s = (sum(seconds.values()) - step_s) / sum(marks.values())
    floor_s = 0.0 if stopwatch.device.type == "cuda" else least_s
    cost_s = min(max(seen_s, floor_s), MOST_MARK_COST * least_s)
    return {owner: max(0.0, value - cost_s * marks[owner]) for owner, value in seconds.items()}


def _is_loss(owner: Owner, outside: Mapping[Owner, float]) -> bool:
    """Of the modules outside the models, a loss has a backward pass, and a transform or a metric has none."""
    return owner == LOSS or Owner("backward", owner.module_id) in outside


def _whole_calls(mean_calls: float) -> int:
    """A layer that runs in some steps only, such as one expert of many, must not look as if it never ran."""
    return max(1, round(mean_calls)) if mean_calls else 0


def _parameter_bytes(module: torch.nn.Module) -> int:
    weights = (weight for weight in module.parameters() if not torch.nn.parameter.is_lazy(weight))
    return sum(weight.numel() * weight.element_size() for weight in weights)


def _is_frozen(module: torch.nn.Module) -> bool:
    return {weight.requires_grad for weight in module.parameters()} == {False}
