"""Taking a rerun's steps in turn: some warm up, some are counted, some are timed whole, and some by layer."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

import torch

from nbgpudiag.measure.layers.activations import SavedActivations
from nbgpudiag.measure.layers.arithmetic import ArithmeticCounter
from nbgpudiag.measure.layers.timeline import OTHER, Stopwatch, Timeline
from nbgpudiag.measure.layers.tracker import Tracker
from nbgpudiag.runtime.halt import Halt

Role = Literal["warm-up", "counted", "whole", "by layer"]

MEASURING_S = 6.0  # the time for all steps, unless the fewest take longer
# The steps of one role follow each other, so that work which comes every few steps, as an update does after
# accumulating gradients, gets its share. Two rounds of such runs even out a drift in the device's speed.
LONGEST_RUN = 8
ROUNDS = 2
MOST_COUNTED_STEPS = 4  # enough for batches that differ in length; each takes the host several times as long
FEWEST_STEPS = 5  # one in each role, and one whose start ends the last of those


def plan(step_s: float, available_steps: int) -> list[Role]:
    """Return the role of each step, within the time allowed and the steps that the cell has."""
    steps = min(available_steps - 1, MEASURING_S / step_s)
    for run in range(LONGEST_RUN, 0, -1):
        roles = _roles(warm_up=2, run=run, rounds=ROUNDS)
        if len(roles) <= steps:
            return roles
    return _roles(warm_up=1, run=1, rounds=1)


def _roles(warm_up: int, run: int, rounds: int) -> list[Role]:
    """Lay the steps out. `run` is the number of consecutive steps in one role."""
    roles: list[Role] = ["warm-up"] * warm_up
    roles += ["counted"] * min(run, MOST_COUNTED_STEPS)
    for _ in range(rounds):
        roles += ["whole"] * run
        roles += ["by layer"] * run
    return roles


@dataclass(frozen=True)
class CountedStep:
    """What was counted in one step."""

    arithmetic: ArithmeticCounter
    activations: SavedActivations
    calls: Counter[int]


class LayerProfiler:
    """Measures each step as its role says. Pass its `on_step` to `Rerun.run`.

    It `trains` if the steps to measure are those with a backward pass.
    """

    def __init__(self, roles: list[Role], device: torch.device, trains: bool) -> None:
        self.tracker = Tracker()
        self.counted: list[CountedStep] = []
        self.whole: list[Timeline] = []
        self.by_layer: list[Timeline] = []
        self._roles = roles
        self._device = device
        self._trains = trains
        self._position = 0  # of the step under way in `roles`
        self._step = ExitStack()  # ends what measures that step
        self._timeline: Timeline | None = None
        self._counting: CountedStep | None = None

    def on_step(self, training: bool, _samples: int) -> None:
        """A step has ended, and the next is about to call its model. A step of the other kind is passed over."""
        self.end_step()
        if training == self._trains:
            self._keep(self._roles[self._position])
            self._position += 1
        if self._position == len(self._roles):
            raise Halt
        self._begin(self._roles[self._position])

    def end_step(self) -> None:
        """Stop measuring the step under way. Safe to repeat."""
        self._step.close()

    def _begin(self, role: Role) -> None:
        if role == "warm-up":
            return
        stopwatch = Stopwatch(self._device)
        tracker = self.tracker
        self._step.callback(tracker.end)
        if role == "counted":
            activations = SavedActivations(tracker, self._device)
            tracker.begin(None, activations.add_graph)
            arithmetic = ArithmeticCounter(tracker, stopwatch)
            self._counting = CountedStep(arithmetic, activations, tracker.calls)
            self._step.enter_context(arithmetic.counting())
            return
        self._timeline = Timeline(stopwatch, OTHER)
        self._step.callback(self._timeline.close)
        if role == "by layer":
            tracker.begin(self._timeline)

    def _keep(self, role: Role) -> None:
        if role == "counted" and self._counting:
            self.counted.append(self._counting)
        elif role == "whole" and self._timeline:
            self.whole.append(self._timeline)
        elif role == "by layer" and self._timeline:
            self.by_layer.append(self._timeline)
