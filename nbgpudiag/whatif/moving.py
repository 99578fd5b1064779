"""Running a loop that was written for the CPU on a GPU, by moving tensors where they meet the model's.

The usual meeting places get cheap wrappers. A torch function mode finds all others, but slows every operator, so it
stays after the first step only if that step needed it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from nbgpudiag import frameworks
from nbgpudiag.runtime import function_modes, module_tree
from nbgpudiag.whatif.loader_overrides import Replace

_METHODS = ("__eq__", "__ne__", "eq", "__add__", "__sub__", "__mul__")  # metrics, and losses that are written out
_LOSSES = ("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div")
_READERS = ("numpy", "__array__")
_FED_IN_FORWARD = (torch.nn.RNNBase, torch.nn.RNNCellBase, torch.nn.Embedding)  # with a new state, or positions
_IN_PLACE_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__")


class Mover(TorchFunctionMode):
    """Moves models to the GPU, and then whatever they compute with."""

    def __init__(self) -> None:
        super().__init__()
        self._copies = WeakTensorKeyDictionary()  # each with its original's version, so that a batch is copied once
        self._mixing: set[Any] = set()  # the functions that have failed on tensors of both devices
        self._has_started = False

    def wrap_usual_places(self, replace: Replace) -> None:
        functional = torch.nn.functional
        for name in [*_LOSSES, *(name for name in vars(functional) if name.endswith("_loss"))]:
            replace(functional, name, self._with_one_device(getattr(functional, name)))
        for name in _METHODS:
            replace(torch.Tensor, name, self._with_one_device(getattr(torch.Tensor, name)))
        for name in _READERS:
            replace(torch.Tensor, name, _from_the_host(getattr(torch.Tensor, name)))
        # A framework that was set up for the CPU may insist on getting the loss there.
        for path in filter(None, (framework.loss_on_own_device for framework in frameworks.FRAMEWORKS)):
            module, class_name, name = path.rsplit(".", 2)
            if owner := getattr(sys.modules.get(module), class_name, None):
                replace(owner, name, _to_the_host(getattr(owner, name)))

    def move(self, model: Any, by_forward: bool) -> None:
        """Move a model that is about to be called, and from now on its inputs."""
        model.to("cuda")
        fed = [module for module in module_tree.submodules(model) if isinstance(module, _FED_IN_FORWARD)]
        for module in {model, *fed}:
            module.register_forward_pre_hook(self._move_inputs, prepend=True, with_kwargs=True)
        if by_forward:
            self._wrap_forward(model)
        if not self._has_started:  # no sooner, or the workers that were forked until now would have the mode too
            self._has_started = True
            self.__enter__()  # type: ignore[no-untyped-call]

    def _wrap_forward(self, model: Any) -> None:
        """No hook sees a call of `forward`. The first is running already, and is left to the mode."""
        forward = model.forward

        def forward_on_gpu(*args: Any, **kwargs: Any) -> Any:
            return forward(*self._on_gpu(args), **self._on_gpu(kwargs))

        model.forward = forward_on_gpu

    def leave_unless_needed(self) -> None:
        if not self._mixing:
            self.leave()

    def leave(self) -> None:
        function_modes.leave_stack(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = function_modes.with_lost_arguments(sys._getframe(1), func, args, kwargs or {})
        if func not in self._mixing:
            try:
                return func(*args, **kwargs)
            except RuntimeError:
                if not _is_mixed([*args, *kwargs.values()]):
                    raise
                self._mixing.add(func)
        if not _is_mixed([*args, *kwargs.values()]):
            return func(*args, **kwargs)
        if _writes_to_the_host(func, args):
            return func(*_mapped(args, torch.Tensor.cpu), **_mapped(kwargs, torch.Tensor.cpu))
        return func(*self._on_gpu(args), **self._on_gpu(kwargs))

    def _move_inputs(self, module: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return self._on_gpu(args), self._on_gpu(kwargs)

    def _with_one_device(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if _is_mixed([*args, *kwargs.values()]):
                return function(*self._on_gpu(args), **self._on_gpu(kwargs))
            return function(*args, **kwargs)

        return call

    def _on_gpu(self, value: Any) -> Any:
        return _mapped(value, self._copy)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cuda:
            return tensor
        if tensor.requires_grad or tensor.is_inference():
            return tensor.cuda()
        version, copy = self._copies.get(tensor, (None, None))
        if version != tensor._version or copy.is_inference():
            copy = tensor.cuda()
            self._copies[tensor] = tensor._version, copy
        return copy  # type: ignore[no-any-return]


def _mapped(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Apply a function to the tensors within lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):  # its batch sizes must stay on the CPU
        return value.cuda() if function(value.data).is_cuda else value.cpu()
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, function) for item in value)
    if type(value) is dict:
        return {key: _mapped(item, function) for key, item in value.items()}
    return value


def _tensors(values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += _tensors(value)
    return found


def _is_mixed(values: list[Any]) -> bool:
    return len({tensor.is_cuda for tensor in _tensors(values)}) > 1


def _writes_to_the_host(func: Any, args: Any) -> bool:
    """Whether a function works in place on a CPU tensor, whose copy would take the result away."""
    name = getattr(func, "__name__", "")
    in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    return in_place and isinstance(args[0], torch.Tensor) and not args[0].is_cuda


def _to_the_host(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *args, **kwargs: function(*args, **kwargs).cpu()


def _from_the_host(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensor, *args, **kwargs: method(tensor.cpu() if tensor.is_cuda else tensor, *args, **kwargs)
