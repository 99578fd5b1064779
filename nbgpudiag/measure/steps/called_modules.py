"""What is known of each module that the loop calls itself, for as long as that module lives."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.fx

from nbgpudiag.measure.data import batches
from nbgpudiag.runtime import module_tree, passive
from nbgpudiag.runtime.guard import skipped

_SEQUENCE_LAYERS = (torch.nn.RNNBase, torch.nn.MultiheadAttention)


class CalledModule:
    """Facts about one outermost module. They hold neither the module nor any tensor."""

    def __init__(self, module: torch.nn.Module) -> None:
        parameters = list(module_tree.parameters(module))
        with batches.without_subclass_code():
            self.trainable = any(passive.attribute(parameter, "requires_grad") for parameter in parameters)
        self.has_time_first_layer = any(map(is_time_first_layer, module_tree.submodules(module)))
        # Some backends of `torch.compile` run a function as such a module, and make a new one at each recompile.
        self.is_compiled_graph = not parameters and passive.is_a(module, torch.fx.GraphModule)
        self.is_new = self.trainable  # it has weights to train, and has yet to be called with gradients
        self.name: str | None = None  # of the whole model's class, once `describe` has been called
        self.parameters: int | None = None
        self.layer_sizes: dict[int, int] = {}  # the parameters of each of that model's layers, by the layer's id
        self.turn: int | None = None  # its place in a sweep, once it has been trained

        # Which dimension of its input holds the samples. Only a layer that takes time first can show that it is not 0.
        self.sample_dimension: int | None = None if self.has_time_first_layer else 0
        self.looks = 0  # at what such a layer is given
        self.layout_settled = False
        self._first_weights = _first_weights(parameters)

    def describe(self, module: torch.nn.Module, caller: FrameType) -> None:
        """Note the name and size of the model that `module` is, or is a layer of."""
        whole_model = module_tree.find_whole_model(module, caller)
        self.name = type(whole_model).__name__
        self.parameters = module_tree.count_parameters(whole_model) or None
        self.layer_sizes = {
            id(layer): module_tree.count_elements(module_tree.own_parameters(layer))
            for layer in module_tree.submodules(whole_model)
        }

    def takes_as_one_sample(self, shape: tuple[int, ...]) -> bool:
        """Whether real numbers of this shape fit its first linear or convolutional layer with no batch dimension."""
        weights = self._first_weights
        return len(shape) == len(weights) - 1 and shape[0] == weights[1]


class CalledModules:
    """Finds a module's `CalledModule`. A new module often has the address of a freed one, so ids alone cannot."""

    def __init__(self, on_freed: Callable[[int], None]) -> None:
        """`on_freed` is given the id of a module that is gone. It may be called at any moment, on any thread."""
        self._on_freed = on_freed
        self._by_id: dict[int, CalledModule] = {}
        self._references: dict[int, weakref.KeyedRef[int, torch.nn.Module]] = {}

    def find(self, module: torch.nn.Module) -> CalledModule:
        key = id(module)
        called = self._by_id.get(key)
        if called is None:
            called = CalledModule(module)
            self._references[key] = weakref.KeyedRef(module, self._forget, key)
            self._by_id[key] = called
        return called

    def trained(self) -> list[CalledModule]:
        """Those that have led a training step, the one under way included."""
        return [called for called in list(self._by_id.values()) if called.layer_sizes]

    def clear(self) -> None:
        """Forget all modules, so that freeing one no longer runs our code."""
        self._references.clear()
        self._by_id.clear()

    @skipped
    def _forget(self, reference: Any) -> None:
        self._references.pop(reference.key, None)
        self._by_id.pop(reference.key, None)
        self._on_freed(reference.key)


def is_time_first_layer(module: torch.nn.Module) -> bool:
    """Whether this is a recurrent or attention layer of PyTorch's, whose input has the samples on dimension 1."""
    return passive.is_a(module, _SEQUENCE_LAYERS) and not passive.attribute(module, "batch_first")


def _first_weights(parameters: list[torch.Tensor]) -> tuple[int, ...]:
    """The shape of the first parameter that is a matrix or a kernel. Empty if there is none."""
    for parameter in parameters:
        if torch.nn.parameter.is_lazy(parameter):
            break
        shape = batches.shape_of(parameter) or ()
        if len(shape) > 1:
            return shape
    return ()
