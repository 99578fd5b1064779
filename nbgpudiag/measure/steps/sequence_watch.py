"""Looking at the first few batches of a run where they pass through the host, for their tokens and padding."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch

from nbgpudiag.measure.data import batches
from nbgpudiag.measure.data.padded_batches import MAX_TENSORS, Padded, find_padded, see_batch
from nbgpudiag.measure.data.padding_signs import MIN_WIDTH, Seen, is_readable, see
from nbgpudiag.measure.steps.layer_inputs import LayerInputs, Size
from nbgpudiag.measure.steps.step import Step
from nbgpudiag.runtime import user_code
from nbgpudiag.runtime.guard import guarded

# Of training, and of evaluation until training begins. All are among the first steps, in which copies are probed.
MAX_LOOKS = 8
LAYER_LOOKS = 2  # of those steps, the ones whose layers are heard of too; in training, the warm-up
MAX_FETCHES = 2  # that are remembered, since Accelerate and Lightning fetch one batch ahead


class Look(NamedTuple):
    """What one step showed."""

    padded: list[Padded]  # of the sequences that reached the model, the largest first
    in_loader: bool
    positions: int  # 0 if the model was given nothing that may be sequences
    values_seen: bool
    layers: LayerInputs | None


class _Pending(NamedTuple):
    """The step under way. Each of its sources is the tensors of one batch."""

    fetched: list[list[Seen]]
    in_loop: list[list[Seen]]
    input_shapes: list[tuple[int, ...]]
    layers: LayerInputs | None


class SequenceWatch:
    """Hears from the probes while it is `active`. An error ends the looking, and nothing else."""

    def __init__(self) -> None:
        self.active = False
        self.looks: dict[bool, list[Look]] = {True: [], False: []}  # by whether the step trained
        self.files: list[str] = []  # the user's, on the stack of the first step that was looked at
        self.cost_s = 0.0
        self._on_error: Callable[[Exception], None] | None = None
        self._fetched: deque[list[Seen]] = deque(maxlen=MAX_FETCHES)
        self._done_with: set[bool] = set()  # keys of `looks`
        self._copied: list[Seen] = []
        self._step: _Pending | None = None
        self.after_fetch = self._safe(self._after_fetch)
        self.before_copy = self._safe(self._before_copy)
        self.before_forward = self._safe(self._before_forward)
        self.before_layer = self._safe(self._before_layer)
        self._end_step = self._safe(self._finish_look)

    def start(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self.active = True

    @property
    def wants_layers(self) -> bool:
        return self._step is not None and self._step.layers is not None

    def after_step(self, ended: Step | None) -> None:
        """Call at the end of each step on the full path, even while not `active`."""
        if ended is None or self._on_error is None:
            return
        if self._step:
            self._end_step(ended.training)
        self.active = self._on_error is not None and not self._done_with & {True, ended.training}

    def _safe(self, function: Callable[..., None]) -> Callable[..., None]:
        def timed(*args: Any) -> None:
            began = perf_counter()
            function(*args)
            self.cost_s += perf_counter() - began

        return guarded(timed, self._fail)

    def _fail(self, error: Exception) -> None:
        on_error = self._on_error
        self._on_error = None
        self._step = None
        self.active = False
        if on_error:
            on_error(error)

    def _after_fetch(self, batch: Any) -> None:
        self._fetched.append(see_batch(batch))

    def _before_copy(self, tensor: torch.Tensor) -> None:
        if len(self._copied) < MAX_TENSORS and is_readable(tensor):
            self._copied.append(see(tensor))

    def _before_forward(self, module: torch.nn.Module, inputs: Any) -> None:
        """An outermost module is about to run. A step's first one takes what was fetched and copied before it."""
        shapes = [tuple(shape) for tensor in batches.tensors(inputs) if (shape := batches.shape_of(tensor))]
        if self._step is None:
            is_early = len(self.looks[bool(self.looks[True]) or torch.is_grad_enabled()]) < LAYER_LOOKS
            layers = LayerInputs() if is_early and any(map(_may_be_sequences, shapes)) else None
            self._step = _Pending(list(self._fetched), [see_batch(inputs), self._copied], [], layers)
            self._copied = []
            self.files = self.files or [frame.f_code.co_filename for frame in user_code.user_frames(sys._getframe())]
        self._step.input_shapes.extend(shapes)
        self._before_layer(module, inputs[0] or inputs[1])

    def _before_layer(self, module: torch.nn.Module, inputs: Any) -> None:
        if self._step and self._step.layers:
            self._step.layers.add(module, inputs)

    def _finish_look(self, training: bool) -> None:
        step = self._step
        self._step = None
        if step is None or training in self._done_with:
            return
        looks = self.looks[training]
        looks.append(_conclude(step))
        # Any other model is left alone after its warm-up, since even a quick look would show in a tiny step.
        has_no_sequences = len(looks) == LAYER_LOOKS and not any(look.padded or work_share(look) for look in looks)
        if has_no_sequences or len(looks) == MAX_LOOKS:
            self._done_with.add(training)


def _may_be_sequences(shape: tuple[int, ...]) -> bool:
    return len(shape) in (2, 3) and max(shape) >= MIN_WIDTH


def _conclude(step: _Pending) -> Look:
    """Padding counts only if it reaches the model: the loop may have trimmed the loader's batch itself."""
    for tensors in (*reversed(step.fetched), *step.in_loop):
        padded = [one for one in find_padded(tensors) if _is_among(one, step.input_shapes)]
        if padded:
            in_loader = any(tensors is fetched for fetched in step.fetched)
            return Look(padded, in_loader, sum(one.positions for one in padded), True, step.layers)
    shape = next(filter(_may_be_sequences, step.input_shapes), None)
    if shape is None:
        return Look([], False, 0, False, None)
    values_seen = any(tensor.shape == shape for tensors in (*step.fetched, *step.in_loop) for tensor in tensors)
    return Look([], False, shape[0] * shape[1], values_seen, step.layers)


def _is_among(padded: Padded, shapes: list[tuple[int, ...]]) -> bool:
    """A decoder is given its targets without their last column."""
    shifted = padded._replace(width=padded.width - 1)
    return any(one.axis_in(shape) is not None for one in (padded, shifted) for shape in shapes)


def work_share(look: Look) -> float | None:
    """The share of the step's arithmetic that is done for every position. None if no layer was seen."""
    if look.layers is None:
        return None
    if look.padded:
        return look.layers.work_share([Size(one.rows, one.width, one.sign == "frames") for one in look.padded])
    sizes = [size for size in look.layers.sequence_sizes() if size.rows * size.width == look.positions]
    return look.layers.work_share(sizes)
