"""Telling trained weights from frozen ones, without reading their values."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable

import torch
from torch import nn

from nbgpudiag.measure import autograd_graph
from nbgpudiag.measure.data import batches
from nbgpudiag.measure.sampling.activity import TRANSFORM_PACKAGES
from nbgpudiag.runtime import module_tree, passive

MAX_NODES = 20_000  # of an autograd graph: enough for a large transformer, and about 20 ms to visit
TWIN_SHARE = 0.9  # a student often has a head that its teacher lacks, and the other way round

Shape = tuple[int, ...]


class TrainedWeights:
    """The parameters that a backward pass was seen to reach. It holds none of them."""

    def __init__(self) -> None:
        self._shapes: dict[int, Shape] = {}  # by id

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._shapes

    def add_graph(self, losses: object) -> bool:
        """Add the parameters that `losses` depend on. Returns False if the graph was too large to tell."""
        with batches.without_subclass_code():
            roots = [passive.attribute(loss, "grad_fn") for loss in batches.tensors(losses)]
        nodes = autograd_graph.find_sources(roots, MAX_NODES)
        for node in filter(autograd_graph.is_weight, nodes):
            if id(node.variable) not in self._shapes:
                self._shapes[id(node.variable)] = _shape(node.variable)
        return len(nodes) < MAX_NODES

    def frozen_share(self, modules: Iterable[nn.Module]) -> float:
        """Of these modules' weights, the share that is not trained."""
        weights = parameters_of(modules)
        frozen = module_tree.count_elements(weight for weight in weights if weight not in self)
        return frozen / module_tree.count_elements(weights) if frozen else 0.0

    def has_twin(self, modules: Iterable[nn.Module]) -> bool:
        """Whether the trained weights have the shapes of these, which may then be their moving average."""
        shapes = Counter(map(_shape, parameters_of(modules)))
        shared = shapes & Counter(self._shapes.values())
        return _elements(shared) >= TWIN_SHARE * _elements(shapes)


class WeightVersions:
    """Notices that modules' weights have been written to, or have begun to train. It keeps no module alive."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = [weakref.ref(module) for module in modules]
        self._first = self._read()

    def have_changed(self) -> bool:
        """False for a module that is gone, as after one fold of several."""
        return any(now is not None and now != first for now, first in zip(self._read(), self._first))

    def _read(self) -> list[list[tuple[int, bool]] | None]:
        modules = [reference() for reference in self._modules]
        with batches.without_subclass_code():
            return [None if module is None else list(map(_state, parameters_of([module]))) for module in modules]


def parameters_of(modules: Iterable[nn.Module]) -> list[torch.Tensor]:
    """The parameters of these modules, each once."""
    return list({id(weight): weight for module in modules for weight in module_tree.parameters(module)}.values())


def version(tensor: torch.Tensor) -> int:
    """Count a tensor's changes in place. One from inference mode has no counter."""
    return 0 if torch.Tensor.is_inference(tensor) else int(passive.attribute(tensor, "_version"))


def training_layers(module: nn.Module) -> set[str]:
    """The classes of the layers below `module` whose results vary because they are in training mode."""
    names = set()
    for layer in module_tree.submodules(module):
        drops = passive.is_a(layer, nn.modules.dropout._DropoutNd) and passive.attribute(layer, "p")
        if passive.attribute(layer, "training") and (drops or passive.is_a(layer, nn.modules.batchnorm._BatchNorm)):
            names.add("Dropout" if drops else "BatchNorm")
    return names


def has_transforms(module: nn.Module) -> bool:
    return any(type(layer).__module__.startswith(TRANSFORM_PACKAGES) for layer in module_tree.submodules(module))


def has_forward_hooks(module: nn.Module) -> bool:
    return any(passive.attribute(layer, "_forward_hooks") for layer in module_tree.submodules(module))


def _state(weight: torch.Tensor) -> tuple[int, bool]:
    return version(weight), passive.attribute(weight, "requires_grad")


def _shape(tensor: torch.Tensor) -> Shape:
    return () if nn.parameter.is_lazy(tensor) else tuple(batches.shape_of(tensor) or ())


def _elements(shapes: Counter[Shape]) -> int:
    return sum(torch.Size(shape).numel() * count for shape, count in shapes.items())
