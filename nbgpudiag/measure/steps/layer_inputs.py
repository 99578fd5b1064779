"""The sizes that a model's layers are given in one step, which show whether they compute on every position."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import nn
from torch.nn.utils.rnn import PackedSequence

from nbgpudiag.measure.data import batches
from nbgpudiag.runtime import module_tree, passive

MAX_CALLS = 2000  # bounds the cost in a model that calls a layer in a loop
# A layer may see a few positions more or fewer than the batch has: a class token, a prompt, or targets shifted by one.
FEWEST_POSITIONS = 0.9
MOST_POSITIONS = 1.25

_Kind = Literal["matrix", "sequence", "packed", "convolution"]


class Size(NamedTuple):
    """Of a batch of sequences."""

    rows: int
    width: int
    may_be_picture: bool = False


class _Call(NamedTuple):
    kind: _Kind
    shape: tuple[int, ...]
    weights: int

    @property
    def positions(self) -> int:
        """How often the weights are applied."""
        if self.kind == "convolution":
            return self.shape[0] * math.prod(self.shape[2:])
        return math.prod(self.shape[:-1])


class LayerInputs:
    """Hears of the modules that one step calls. It keeps only shapes."""

    def __init__(self) -> None:
        self.module_calls = 0
        self._calls: list[_Call] = []
        self._ids: list[tuple[int, ...]] = []  # the shapes that embeddings were given

    def add(self, module: nn.Module, inputs: Any) -> None:
        self.module_calls += 1
        if self.module_calls > MAX_CALLS:
            return
        shapes = [batches.shape_of(weight) or () for weight in _set_weights(module)]
        weights = sum(math.prod(shape) for shape in shapes if len(shape) > 1)
        _, shape = batches.first_array(inputs) if weights else (None, None)
        if not shape:
            return
        if passive.is_a(module, (nn.Embedding, nn.EmbeddingBag)):
            self._ids.append(tuple(shape))
        elif _is_layer(module):
            is_packed = type(inputs) is tuple and passive.is_a(inputs[0], PackedSequence)
            self._calls.append(_Call("packed" if is_packed else _kind(module), tuple(shape), weights))

    def work_share(self, sizes: Sequence[Size]) -> float | None:
        """The share of the arithmetic that is done for every position of these sizes. None if no layer was seen."""
        whole = sum(call.weights * call.positions for call in self._calls)
        if not whole:
            return None
        part = 0
        convolved_rows = 0  # after a convolution along the sequences, their length may be any
        for call in self._calls:
            for size in sizes:
                if call.kind == "convolution" and _runs_along(call, size):
                    convolved_rows = size.rows
            is_downstream = convolved_rows in call.shape[:2] and len(call.shape) > 2
            if is_downstream or any(_covers(call, size) for size in sizes):
                part += call.weights * call.positions
        return part / whole

    def sequence_sizes(self) -> list[Size]:
        """The sizes of what may be sequences, going by the layers alone. Rows and width may be swapped."""
        shapes: list[tuple[int, ...]] = [shape for shape in self._ids if len(shape) == 2]
        shapes += [call.shape for call in self._calls if call.kind == "sequence" and len(call.shape) == 3]
        return [Size(shape[0], shape[1]) for shape in shapes]


def _set_weights(module: nn.Module) -> list[Any]:
    return [weight for weight in module_tree.own_parameters(module) if not nn.parameter.is_lazy(weight)]


def _is_layer(module: nn.Module) -> bool:
    """The weights of a module with children are such things as a table of positions. Attention is the exception."""
    return passive.is_a(module, nn.MultiheadAttention) or not passive.attribute(module, "_modules")


def _kind(module: nn.Module) -> _Kind:
    if passive.is_a(module, nn.modules.conv._ConvNd):
        return "convolution"
    return "sequence" if passive.is_a(module, (nn.RNNBase, nn.MultiheadAttention)) else "matrix"


def _runs_along(convolution: _Call, size: Size) -> bool:
    if size.may_be_picture and len(convolution.shape) > 3:
        return False
    return convolution.shape[0] == size.rows and size.width in convolution.shape[2:]


def _covers(call: _Call, size: Size) -> bool:
    if call.kind in ("convolution", "packed"):
        return False
    return FEWEST_POSITIONS <= call.positions / (size.rows * size.width) <= MOST_POSITIONS
