"""Noting the losses of a rerun's first steps, without waiting for the GPU."""

from __future__ import annotations

import random
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nbgpudiag.runtime.checkpoints import in_backward_pass
from nbgpudiag.runtime.guard import guarded, skipped
from nbgpudiag.runtime.patches import Patches
from nbgpudiag.sandbox.effects.scope import inside
from nbgpudiag.whatif.loader_overrides import Loaders

STEPS = 6  # enough for a wrong update to show. Later, training has amplified rounding errors too much
MOST_LOSSES_A_STEP = 64  # a loop may call `backward` for each sample
OTHER_SEED = 7919  # any number that is unlikely to be the user's


@dataclass(frozen=True)
class StepLosses:
    """The scalars on which one step called `backward`, and what they depend on besides the weights."""

    losses: tuple[float, ...]
    samples: int
    random_state: int  # a hash of the global generators' states at the step's end, and of the number of workers
    rows: str | None = None  # the indices that a DataLoader drew for it, as text


class FirstLosses:
    """Watches one rerun. If it `reseeds`, PyTorch draws other random numbers from the second step on."""

    def __init__(self, loaders: Loaders, *, reseeds: bool) -> None:
        self._loaders = loaders
        self._reseeds = reseeds
        self._is_watching = True
        self._open: list[torch.Tensor] = []
        self._steps: list[tuple[StepLosses, list[torch.Tensor]]] = []
        self._unscaled: dict[int, torch.Tensor] = {}  # by the id of what a GradScaler made of it

    def install(self, patches: Patches) -> None:
        backward = torch.autograd.backward
        scale = torch.amp.GradScaler.scale
        note_backward = guarded(self._note_backward, self._give_up)
        note_scaling = guarded(self._note_scaling, self._give_up)

        @skipped
        def watched_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if self._is_watching:
                note_backward(tensors)
            backward(tensors, *args, **kwargs)

        @skipped
        def watched_scale(scaler: Any, outputs: Any) -> Any:
            scaled = scale(scaler, outputs)
            if self._is_watching:
                note_scaling(outputs, scaled)
            return scaled

        patches.set(torch.autograd, "backward", watched_backward)
        patches.set(torch.amp.GradScaler, "scale", watched_scale)

    def _give_up(self, _: Exception) -> None:
        self._is_watching = False

    def _note_scaling(self, loss: Any, scaled: Any) -> None:
        if _is_scalar(loss):
            self._unscaled[id(scaled)] = loss.detach().clone()

    def _note_backward(self, tensors: Any) -> None:
        # Reentrant checkpointing starts backward passes of its own, within the user's.
        if not inside() or in_backward_pass():
            return
        if _is_capturing():  # the values exist only when the graph is replayed
            self._is_watching = False
            return
        for loss in tensors if isinstance(tensors, list | tuple) else [tensors]:
            if _is_scalar(loss) and len(self._open) < MOST_LOSSES_A_STEP:
                self._open.append(self._unscaled.pop(id(loss), loss).detach().clone())

    def end_step(self, samples: int) -> None:
        """Call it after each training step, before any of the workers' batches are dropped."""
        if not self._is_watching or _is_capturing():
            return
        step = StepLosses((), samples, _random_state(self._loaders.workers))
        self._steps.append((step, self._open))
        self._open = []
        self._unscaled.clear()
        if self._reseeds and len(self._steps) == 1:
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                generator.manual_seed(OTHER_SEED)
        # This step's batch was fetched before any were dropped. Which comes next depends on the timing.
        if len(self._steps) == STEPS or self._loaders.has_dropped:
            self._is_watching = False

    def read(self) -> tuple[StepLosses, ...]:
        """Return the steps that were noted. Call it once the cell has ended, since it waits for the GPU."""
        drawn = self._loaders.replay or self._loaders.drawn
        steps = []
        for index, (step, losses) in enumerate(self._steps):
            rows = repr(drawn[index]) if index < len(drawn) else None
            steps.append(replace(step, losses=tuple(loss.item() for loss in losses), rows=rows))
        return tuple(steps)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1 and value.is_floating_point()


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _random_state(workers: int) -> int:
    """Each worker has generators of its own, so their number decides what the random transforms draw."""
    numpy_state: Any = np.random.get_state()
    _, numpy_keys, numpy_position, *_ = numpy_state
    _, python_keys, _ = random.getstate()
    gpu_offsets = tuple(generator.get_offset() for generator in torch.cuda.default_generators)
    torch_state = torch.get_rng_state().numpy().tobytes()
    checksum = zlib.crc32(torch_state + numpy_keys.tobytes())  # the hash of bytes differs between processes
    return hash((checksum, gpu_offsets, numpy_position, python_keys, workers))
