"""Collecting what the record says about the user's model: its size, its device, its memory and observations."""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from nbgpudiag.measure.data import batches
from nbgpudiag.measure.model import debug_flags, half_precision, parts
from nbgpudiag.measure.model.growth import GrowthDetector
from nbgpudiag.measure.model.memory_meter import MemoryInUse, MemoryMeter
from nbgpudiag.record.model import Model, Observation
from nbgpudiag.runtime import guard, module_tree, optimizers, passive, user_code

# Counting a module's parameters walks its whole tree. The limit bounds that cost in a loop that keeps making modules,
# and leaves room for the few models and losses of any other.
MAX_MODULES = 64
# Only the first backward passes are searched for half precision. A loop may have several losses, but its precision
# does not change later.
MAX_GRAPHS = 4
MAX_UPDATES = 6  # of optimizers are looked at: enough for a loop that updates several in turn
LOOKS = 2  # at each module, since lazy parameters get their shape only during its first call


class ModelInspector:
    """Builds up the record's `Model` and observations. The training thread calls it now and then, not at every step."""

    def __init__(self) -> None:
        self.model = Model()
        self.clues: dict[str, Observation] = {}  # by the name of the flag or variable
        self.suspects_growth = False  # in memory that `memory` does not read
        self._looks: Counter[tuple[int, bool]] = Counter()  # by a module's id, and whether gradients were on
        self._called_with_gradients = False  # at the model's `called_at`
        self._autocast_seen_in_evaluation = False  # and nowhere else
        self._graphs_left = MAX_GRAPHS
        self._updates_left = MAX_UPDATES
        self._memory = MemoryMeter()
        self._growth = GrowthDetector()

    def inspect(self, subject: Any, frame: FrameType) -> None:
        """Learn from a module that `frame` is about to call, or from the tensors that a backward pass starts from."""
        tensor: torch.Tensor | None
        if isinstance(subject, torch.nn.Module):
            self._inspect_module(subject, frame)
            tensor = next(module_tree.parameters(subject), None)
        else:
            tensor = next(batches.tensors(subject), None)
            self._inspect_graph(tensor)
        if tensor is not None:
            self._update_device(tensor)
        self._observe_debug_flags(frame)

    def inspect_update(self, frame: FrameType) -> None:
        """Learn from the optimizer whose step `frame` is about to make."""
        if self._updates_left <= 0:
            return
        self._updates_left -= 1
        optimizer: Any = user_code.local_variables(frame).get("self")
        if passive.is_a(optimizer, torch.optim.Optimizer):
            described = optimizers.describe(optimizer)
            if described not in self.model.optimizers:
                self.model = replace(self.model, optimizers=(*self.model.optimizers, described))

    def memory(self, gpu_index: int | None, age_s: float) -> MemoryInUse:
        """Read the memory in use `age_s` into the run and, if it has grown, look for the variables that hold it.

        Both figures are None if the last reading is too recent.
        """
        reading = self._memory.read_if_due(gpu_index, age_s)
        if reading is None:
            return MemoryInUse()
        if self._memory.check_growth(reading) or self.suspects_growth:
            self.suspects_growth = False
            # A container that has reached its bound does not explain this growth.
            self.clues = {name: clue for name, clue in self.clues.items() if clue.stops_at_s is None}
            for observation in self._growth.find_growing(sys._getframe(), age_s):
                self.clues[observation.name] = observation
        return reading

    def _inspect_module(self, module: torch.nn.Module, frame: FrameType) -> None:
        use = (id(module), torch.is_grad_enabled())
        has_room = use in self._looks or len(self._looks) < MAX_MODULES
        if has_room and self._looks[use] < LOOKS:
            self._measure_module(module, frame)
            self._looks[use] += 1
        self._inspect_autocast()

    def _inspect_autocast(self) -> None:
        """Once the model has trained, autocast around its evaluation says nothing of the loop."""
        trains = self._called_with_gradients
        if trains and self._autocast_seen_in_evaluation:
            self._autocast_seen_in_evaluation = False
            self.model = replace(self.model, autocast=False)
        counts = torch.is_grad_enabled() or not trains
        if counts and not self.model.autocast and half_precision.in_autocast():
            self._autocast_seen_in_evaluation = not torch.is_grad_enabled()
            self.model = replace(self.model, autocast=True)

    def _inspect_graph(self, loss: torch.Tensor | None) -> None:
        """Accelerate and the Trainer turn autocast on inside `forward`, where only its results can be seen."""
        if loss is None or self.model.autocast or self._graphs_left <= 0:
            return
        self._graphs_left -= 1
        if half_precision.in_graph(loss):
            self.model = replace(self.model, autocast=True)

    def _measure_module(self, module: torch.nn.Module, frame: FrameType) -> None:
        """Take the module for the model if it is the largest so far."""
        whole_model = module_tree.find_whole_model(module, frame)
        parameters = module_tree.count_parameters(whole_model)
        if parameters:
            part = parts.describe(whole_model, parameters, by_forward=whole_model is not module)
            if part not in self.model.parts:
                self.model = replace(self.model, parts=(*self.model.parts, part))
        is_largest = parameters > (self.model.parameters or 0)
        if is_largest and half_precision.in_weights(whole_model):
            self.model = replace(self.model, autocast=True)
        # A cell may evaluate before it trains, but advice belongs on the line that trains.
        with_gradients = torch.is_grad_enabled()
        now_trains = with_gradients and not self._called_with_gradients and parameters == self.model.parameters
        if is_largest or now_trains or not self.model.called_at:
            self._called_with_gradients = with_gradients
            called_at = user_code.locate(_skip_forward_frames(frame))
            self.model = replace(self.model, parameters=parameters or None, called_at=called_at)
        if not self.model.compiled and guard.is_compiled(module):
            self.model = replace(self.model, compiled=True)

    def _update_device(self, tensor: torch.Tensor) -> None:
        """The model counts as being on the CPU only if nothing was ever computed elsewhere."""
        if self.model.device not in (None, "cpu"):
            return
        with batches.without_subclass_code():
            device = str(passive.attribute(tensor, "device") or "cpu")
        if device != self.model.device:
            self.model = replace(self.model, device=device)

    def _observe_debug_flags(self, frame: FrameType) -> None:
        device = self.model.device or ""
        for flag in debug_flags.find_enabled(on_gpu=device.startswith("cuda")):
            if flag.name not in self.clues:
                self.clues[flag.name] = debug_flags.observe(flag, frame)


def _skip_forward_frames(frame: FrameType) -> FrameType:
    while frame.f_code.co_name == "forward" and frame.f_back:
        frame = frame.f_back
    return frame
