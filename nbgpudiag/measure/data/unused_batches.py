"""Whether the batches ever reach the loss.

For a few steps a torch function mode follows each batch through the operations that read it. In a sound loop it is
gone again before the model runs. Whatever it cannot follow counts as use. That includes any tensor that appears or
changes out of its sight, as through `Variable(x)`, a scripted function, or indexing in PyTorch 2.3.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils.weak import WeakIdKeyDictionary

from nbgpudiag.measure.data import batches
from nbgpudiag.runtime import guard, module_tree, user_code

STEPS = 3
_METADATA = frozenset({"__get__", "size", "dim", "numel", "__len__", "element_size", "is_pinned", "is_floating_point"})


class UnusedBatchTracker(TorchFunctionMode):
    def __init__(self, fetching: Callable[[], bool]) -> None:
        super().__init__()
        self._fetching = fetching
        self._derived: Any = WeakIdKeyDictionary()
        self._versions: Any = WeakIdKeyDictionary()  # of all tensors that were seen
        self.clean_steps = self._followed = 0
        self.unused = self._pushed = False
        # Compiled code would be compiled again for the mode.
        self.done = any(map(guard.is_compiled, user_code.variables_in_use(sys._getframe()).values()))

    def follow(self, batch: Any) -> None:
        """Called at a fetch, when no batch is waiting to be used."""
        leaves = list(batches.leaves(batch))
        self._followed += 1
        if self.clean_steps >= STEPS:
            self.unused = True
        if self.unused or not all(type(leaf) is torch.Tensor for leaf in leaves):
            self.finish()
        elif not self.done and (self._pushed or not _get_current_function_mode_stack()):
            self._derived.update((leaf, True) for leaf in leaves)
            if not self._pushed:
                self._pushed = True
                _push_mode(self)

    def _reads(self, values: Any) -> bool:
        return any(tensor in self._derived for tensor in batches.tensors(values))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.done or self._fetching():
            return func(*args, **(kwargs or {}))
        inputs = list(batches.tensors((args, kwargs)))
        if self._followed > 1:  # in the first step all are new
            self.done = any(t not in self._derived and self._versions.get(t) != _version(t) for t in inputs)
        result = func(*args, **(kwargs or {}))
        if self.done:
            return result
        outputs = list(batches.tensors(result))
        self._versions.update((tensor, _version(tensor)) for tensor in inputs + outputs)
        if any(tensor in self._derived for tensor in inputs):
            changed = any(output is args[0] and output not in self._derived for output in outputs if args)
            if changed or not (outputs or getattr(func, "__name__", "") in _METADATA):
                self.done = True  # its values went somewhere that cannot be followed
            self._derived.update((output, True) for output in outputs)
        return result

    def before_forward(self, module: torch.nn.Module, inputs: Any) -> None:
        # A mode turns attention's inference fast path off, and cannot see into TorchScript or compiled code.
        if (
            self.done
            or self._reads(inputs)
            or guard.is_compiled(module)
            or any(map(_opaque, module_tree.submodules(module)))
        ):
            self.finish()

    def before_backward(self, losses: Any) -> None:
        if self._reads(losses):
            self.finish()

    def after_step(self, trained: bool) -> None:
        self.clean_steps += self._pushed and trained and not self.done

    def finish(self) -> None:
        """Safe to repeat: the mode is off the stack while one of its own calls, such as `backward`, runs."""
        self.done = True
        self._derived.clear()  # `torch.utils.swap_tensors` refuses a tensor that has a weak reference
        self._versions.clear()
        if self._pushed and self in (modes := _get_current_function_mode_stack()):
            for _ in modes:
                _pop_mode()
            for mode in modes:
                if mode is not self:
                    _push_mode(mode)
            self._pushed = False

    @property
    def gone(self) -> bool:
        return self.done and not self._pushed


def _version(tensor: torch.Tensor) -> int:
    """Counts changes in place, except an optimizer's."""
    with batches.without_subclass_code():
        return 0 if tensor.requires_grad or tensor.is_inference() else int(tensor._version)


def _opaque(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or (
        isinstance(module, torch.nn.MultiheadAttention) and not module.training
    )
