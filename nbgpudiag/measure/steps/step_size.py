"""Working out how many samples a step has, from its loader and from what its modules are given."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from nbgpudiag.measure.data import batches
from nbgpudiag.measure.data.batches import UNKNOWN_SIZE
from nbgpudiag.measure.steps.called_modules import CalledModule
from nbgpudiag.runtime import passive

# A policy is updated on at least this many times the observations that it acts on at once: A2C's default is 5.
# Two calls on parts of one batch, or an evaluation's batch and a training one, differ by less.
MIN_BATCH_RATIO = 4
# A time-first layer shows the layout at once, unless a sequence is as long as its batch. Each look slows a step down.
MAX_LAYOUT_LOOKS = 4


class ModuleInput(NamedTuple):
    """The first array that a module was given."""

    module: CalledModule
    shape: tuple[int, ...]
    is_real: bool  # of floating-point numbers, as against indices
    is_slice: bool  # a view of a larger tensor

    @classmethod
    def of(cls, module: CalledModule, inputs: Any) -> ModuleInput | None:
        """Describe a call's `inputs`, or return None if they hold no array."""
        array, shape = batches.first_array(inputs)
        if not shape:
            return None
        if type(array) is not torch.Tensor:
            return cls(module, shape, is_real=False, is_slice=False)
        with batches.without_subclass_code():
            base = array._base
            is_slice = base is not None and torch.Tensor.numel(base) > array.numel()
            return cls(module, shape, array.is_floating_point(), is_slice)

    @property
    def samples(self) -> int:
        """The number of samples, or `UNKNOWN_SIZE` if either of two dimensions may hold them."""
        if self.is_real and self.module.takes_as_one_sample(self.shape):
            return 1
        dimension = self.module.sample_dimension
        if not self.may_be_sequences or self.shape[0] == self.shape[1]:
            dimension = 0
        return UNKNOWN_SIZE if dimension is None else int(self.shape[dimension])

    @property
    def may_be_sequences(self) -> bool:
        """Whether it has the dimensions of a batch of tokens, or of a batch of their features."""
        return len(self.shape) in (2, 3)

    @property
    def has_open_layout(self) -> bool:
        return self.may_be_sequences and not self.module.layout_settled

    def is_batch_of(self, other: ModuleInput, min_ratio: int = MIN_BATCH_RATIO) -> bool:
        """Whether this holds at least `min_ratio` times as many samples as `other`, of the same kind."""
        is_same_kind = self.shape[-1] == other.shape[-1] and self.is_real == other.is_real
        return is_same_kind and 0 < min_ratio * other.samples <= self.samples


class StepSize:
    """Collects the evidence of one step's size."""

    def __init__(self, first: ModuleInput | None, loaded: int | None, batch_size: int | None) -> None:
        """`first` is the input of the step's first computation.

        If a loader fed the step, `loaded` is the size of the batch as counted there, and `batch_size` its setting.
        """
        self.first = first
        self.batch = first  # what a backward pass would train on
        self._loaded = loaded
        self._batch_size = batch_size
        self._further_singles = 0  # calls like the first, on one sample each, that add to the same loss

    def samples(self, training: bool) -> int:
        """The step's samples, or `UNKNOWN_SIZE`."""
        first = self.first
        if self._loaded is not None:
            return first.samples if first and self._loader_counted_time(first) else self._loaded
        if not first or not self.batch:
            return UNKNOWN_SIZE
        if not training:
            return first.samples
        if self.batch is not first:
            return self.batch.samples
        return first.samples + self._further_singles

    @property
    def is_plain(self) -> bool:
        """Whether the loader's count, or else the first input's first dimension, gives the samples."""
        first = self.first
        if not first:
            return True
        if self._loaded is not None:
            return self.samples(training=True) == self._loaded
        return self.samples(training=True) == first.shape[0] and first.module.sample_dimension == 0

    @property
    def began_with_one_sample(self) -> bool:
        """Whether the step has no loader, and has so far seen only single samples, as of an agent that acts."""
        first = self.first
        return self._loaded is None and first is not None and self.batch is first and first.samples == 1

    def add_call(self, module: CalledModule, inputs: Any, extends_graph: bool) -> None:
        """Take a further call before the first backward pass. With `extends_graph`, it repeats the first, with a graph.

        An agent may act and then learn from a batch, or learn from the graphs of all its actions, as in REINFORCE.
        """
        first = self.first
        if self._loaded is not None or not first or self.batch is not first:
            return
        given = ModuleInput.of(module, inputs)
        if not given:
            return
        is_batch = given.is_batch_of(first)
        is_further_single = extends_graph and given.is_real and given.samples == first.samples == 1
        if not (is_batch or is_further_single) or _carry_a_graph(inputs):  # then they are a model's own results
            return
        if is_batch:
            self.batch = given
        else:
            self._further_singles += 1

    def _loader_counted_time(self, first: ModuleInput) -> bool:
        """Where no sampler hands out the rows, a batch is counted by its first dimension."""
        is_time_first = first.module.sample_dimension == 1 and self._loaded == first.shape[0]
        return is_time_first and self._batch_size in (None, first.samples)

    def restart(self, samples: int) -> None:
        """Stand for a later step, whose size the fast path has noted."""
        self._loaded = samples

    def restart_with_input(self, shape: tuple[int, ...]) -> None:
        """Stand for a later step with no loader, whose first input had this shape."""
        if self.first:
            self.first = self.first._replace(shape=tuple(shape))
            self.batch = self.first

    # The layout of sequences. A layer's `batch_first` alone does not tell it, since a model may transpose its input.

    def begin_look(self) -> bool:
        """Return whether to watch the calls inside a module that has a time-first layer, and count that as a look."""
        first = self.first
        if not first or not first.has_open_layout or first.module.looks >= MAX_LAYOUT_LOOKS:
            return False
        first.module.looks += 1
        return True

    def see_time_first_layer(self, inputs: Any) -> None:
        """Learn the layout of the step's first input, from what such a layer was given."""
        first = self.first
        if not first or not first.has_open_layout:
            return
        _, shape = batches.first_array(inputs)
        layer_samples = shape[1] if shape and len(shape) == 3 else None
        rows, columns = first.shape[:2]
        is_time_first = columns == layer_samples and rows != layer_samples
        first.module.sample_dimension = 1 if is_time_first else 0
        first.module.layout_settled = rows != columns


def _carry_a_graph(inputs: Any) -> bool:
    with batches.without_subclass_code():
        return any(passive.attribute(tensor, "grad_fn") is not None for tensor in batches.tensors(inputs))
