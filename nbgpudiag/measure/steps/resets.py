"""Telling when a module starts over as a new model, as in a k-fold that resets its weights for each fold."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nbgpudiag.measure.data import batches
from nbgpudiag.measure.steps.called_modules import CalledModules
from nbgpudiag.measure.steps.module_call import Args, Kwargs
from nbgpudiag.runtime import module_tree, user_code

MIN_RESET_SHARE = 0.5  # of a model's parameters; with less, a new head is being trained on the same body


class _Applying(NamedTuple):
    layer: torch.nn.Module
    versions: list[int]  # of its own parameters, before the function was applied


class WeightResets:
    """A trained module starts over if, between two steps, most of its weights are reset and an optimizer is made.

    Loading weights may also restore the best ones for a second stage of fine-tuning. So it counts as a reset only if
    the optimizer is made by the same lines as the one before, that is, in a loop.
    """

    def __init__(self, modules: CalledModules, leave_fast_path: Callable[[], None]) -> None:
        self._modules = modules
        self._leave_fast_path = leave_fast_path
        self._initialized: set[int] = set()  # the ids of trained layers
        self._loaded: set[int] = set()
        self._has_new_optimizer = False
        self._optimizer_lines: list[tuple[str, int]] = []  # the user's, on the stack when the latest was made
        self._earlier_lines: list[tuple[str, int]] = []  # the same, as of the latest training step

    def before_optimizer_is_made(self, *_: Any) -> None:
        frames = user_code.stack(sys._getframe())
        lines = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames]
        self._optimizer_lines = [(file, line) for file, line in lines if user_code.is_users_file(file)]
        self._has_new_optimizer = True
        self._leave_fast_path()

    def before_reset(self, args: Args, _: Kwargs) -> None:
        """A layer's `reset_parameters` is called."""
        self._note(self._initialized, args[0])

    def before_load(self, args: Args, _: Kwargs) -> None:
        for layer in module_tree.submodules(args[0]):
            self._note(self._loaded, layer)

    def before_apply(self, args: Args, _: Kwargs) -> _Applying | None:
        """`apply` also serves to freeze layers or set their mode, so it counts only where it writes to weights."""
        layer = args[0]
        return _Applying(layer, _versions(layer)) if self._is_trained(layer) else None

    def after_apply(self, applying: _Applying, _: Any) -> None:
        if _versions(applying.layer) != applying.versions:
            self._note(self._initialized, applying.layer)

    def before_training(self) -> None:
        """A forward pass with gradients begins. Each module that has started over loses its place in the sweep."""
        if self._has_new_optimizer:
            is_in_loop = self._optimizer_lines == self._earlier_lines
            reset = self._initialized | self._loaded if is_in_loop else self._initialized
            for module in self._modules.trained() if reset else ():
                reset_size = sum(module.layer_sizes.get(layer, 0) for layer in reset)
                if reset_size > MIN_RESET_SHARE * sum(module.layer_sizes.values()):
                    module.turn = None
            self._earlier_lines = self._optimizer_lines
            self._has_new_optimizer = False
        self._initialized.clear()
        self._loaded.clear()

    def _note(self, layers: set[int], layer: torch.nn.Module) -> None:
        if self._is_trained(layer):
            layers.add(id(layer))
            self._leave_fast_path()

    def _is_trained(self, layer: torch.nn.Module) -> bool:
        return any(id(layer) in module.layer_sizes for module in self._modules.trained())


def _versions(layer: torch.nn.Module) -> list[int]:
    """PyTorch counts each tensor's changes in place."""
    with batches.without_subclass_code():
        return [parameter._version for parameter in module_tree.own_parameters(layer)]
