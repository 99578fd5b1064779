"""What the user's program is: its model and device, its memory, and clues. Looked at now and then, between steps."""

from __future__ import annotations

import sys
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from types import FrameType
from typing import Any

import psutil
import torch

from nbgpudiag.measure.data import batches
from nbgpudiag.measure.model import clues
from nbgpudiag.record.model import Model, Observation
from nbgpudiag.runtime import cuda, guard, module_tree, passive, user_code

MAX_MODULES = 64
GROWTH_BYTES = 1 << 20  # memory must rise by this, and by twice as much each time, for a look at the loop's variables


class ModelInspector:
    def __init__(self) -> None:
        self.model = Model()
        self.clues: dict[str, Observation] = {}
        self._parameters: dict[int, int] = {}  # by module
        self._growth, self._growth_looks = clues.Growth(), 0
        self._memory: tuple[int | None, int | None] = None, None
        self._memory_at = 0.0

    def inspect(self, subject: Any, frame: FrameType) -> None:
        """`subject` is a module about to run, or the tensors that a backward pass starts from."""
        model = self.model
        tensor: torch.Tensor | None
        if isinstance(subject, torch.nn.Module):
            if id(subject) not in self._parameters and len(self._parameters) < MAX_MODULES:
                owner = user_code.local_variables(frame).get("self") if frame.f_code.co_name == "forward" else None
                size = _count(owner if passive.is_a(owner, torch.nn.Module) else subject)
                self._parameters[id(subject)] = size
                if size > (model.parameters or 0) or not model.called_at:
                    caller = next(f for f in user_code.stack(frame) if f.f_code.co_name != "forward" or not f.f_back)
                    model = replace(model, parameters=size or None, called_at=user_code.locate(caller))
                model = replace(model, compiled=model.compiled or guard.is_compiled(subject))
            if torch.is_autocast_enabled() and not model.autocast:
                model = replace(model, autocast=True)
            tensor = next(module_tree.parameters(subject), None)
        else:
            tensor = next(batches.tensors(subject), None)
        # The model counts as being on the CPU only if nothing was ever computed elsewhere.
        if tensor is not None and model.device in (None, "cpu"):
            with batches.without_subclass_code():
                device = str(passive.attribute(tensor, "device") or "cpu")
            if device != model.device:
                model = replace(model, device=device)
        self.model = model
        for name, pattern in clues.switches((model.device or "").startswith("cuda")):
            if name not in self.clues:
                self.clues[name] = clues.switch_clue(name, pattern, frame)

    def memory(self, card: int | None, age_s: float) -> tuple[int | None, int | None]:
        """Bytes on the card and on the host, or Nones if it was measured a moment ago."""
        if perf_counter() < self._memory_at:
            return None, None
        self._memory_at = perf_counter() + min(2.0, age_s / 20)
        gpu_bytes, peak_bytes = (None, None) if card is None else cuda.memory(card)
        host_bytes = None
        with suppress(OSError, psutil.Error):
            usage = psutil.Process().memory_info()
            host_bytes = usage.rss - getattr(usage, "shared", 0)  # mapped files and workers' batches are no leak
        self.model = replace(self.model, gpu_peak_bytes=peak_bytes)
        now = gpu_bytes, host_bytes
        step_bytes = GROWTH_BYTES << self._growth_looks
        if any(new and new - (old or 0) > step_bytes for old, new in zip(self._memory, now)):
            self._memory, self._growth_looks = now, self._growth_looks + 1
            self.clues |= {clue.name: clue for clue in self._growth.look(sys._getframe())}
        return now


def _count(module: Any) -> int:
    made = (tensor for tensor in module_tree.parameters(module) if not torch.nn.parameter.is_lazy(tensor))
    with batches.without_subclass_code():
        return sum(torch.Tensor.numel(tensor) for tensor in made)
