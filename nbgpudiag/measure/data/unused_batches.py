"""Finding out whether a loader's batches ever reach the loss.

For a few steps, a torch function mode follows each batch through the operations that read it. In a sound loop the
mode is removed again before the model runs. Whatever the mode cannot follow counts as use. That includes any tensor
that appears or changes without passing through it, as by `Variable(x)`, a scripted function, or indexing in
PyTorch 2.3.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack, _push_mode
from torch.utils.weak import WeakIdKeyDictionary

from nbgpudiag.measure.data import batches
from nbgpudiag.measure.data.observing_mode import ObservingMode
from nbgpudiag.runtime import function_modes, guard, module_tree, user_code

# The training steps that must ignore their batch before the loader counts as unused. More steps would be surer, but
# the mode slows every operation meanwhile.
STEPS_FOR_VERDICT = 3
# Functions that return no tensor and reveal none of a tensor's values. `__get__` reads an attribute such as `shape`.
_METADATA = frozenset({"__get__", "size", "dim", "numel", "__len__", "element_size", "is_pinned", "is_floating_point"})


class UnusedBatchTracker(ObservingMode):
    """Follows batches until one may have been used, or `unused` is proved. Operations pass unseen while `is_paused`."""

    def __init__(self, is_paused: Callable[[], bool], on_error: Callable[[Exception], None]) -> None:
        super().__init__(self._check_inputs, self._propagate, self._give_up)
        self.unused = False
        self._is_paused = is_paused
        self._on_error = on_error
        self._derived: Any = WeakIdKeyDictionary()  # as a set: the batches' tensors, and all computed from them
        self._versions: Any = WeakIdKeyDictionary()  # of every tensor that has passed through the mode
        self._batches_followed = 0
        self._steps_without_use = 0
        self._installed = False  # on PyTorch's stack of modes
        # Compiled code would be compiled again for the mode, so a loop that has any is not followed.
        variables = user_code.variables_in_use(sys._getframe())
        self.is_over = any(map(guard.is_compiled, variables.values()))

    @property
    def gone(self) -> bool:
        """Whether the tracker has finished and left the stack of modes, so that `unused` is final."""
        return self.is_over and not self._installed

    def follow(self, batch: Any) -> None:
        """Start to follow a batch that has just been fetched. No earlier batch may be waiting to be used."""
        leaves = list(batches.leaves(batch))
        self._batches_followed += 1
        if self._steps_without_use >= STEPS_FOR_VERDICT:
            self.unused = True
        all_plain_tensors = all(type(leaf) is torch.Tensor for leaf in leaves)
        if self.unused or not all_plain_tensors:
            self.finish()
            return
        if self.is_over:
            return
        if not self._installed and _get_current_function_mode_stack():
            return  # the `with` block of another mode would pop this mode in place of its own
        self._mark_derived(leaves)
        if not self._installed:
            self._installed = True
            _push_mode(self)

    def before_forward(self, module: torch.nn.Module, inputs: Any) -> None:
        """Finish if the model gets the batch, or must not run under a mode."""
        if self.is_over or self._any_derived(inputs) or _conflicts_with_mode(module):
            self.finish()

    def before_backward(self, losses: Any) -> None:
        """Finish if the batch has reached the loss."""
        if self._any_derived(losses):
            self.finish()

    def after_step(self, trained: bool) -> None:
        """Count a step. `trained`: it had a backward pass."""
        if trained and self._installed and not self.is_over:
            self._steps_without_use += 1

    def finish(self) -> None:
        """Stop following, and leave the stack of modes if that is possible. Repeat the call until `gone`.

        PyTorch takes a mode off the stack during a call that the mode handles, such as `backward`, and puts it back.
        """
        self.is_over = True
        self._derived.clear()  # `torch.utils.swap_tensors` refuses a tensor that has a weak reference
        self._versions.clear()
        if self._installed and function_modes.leave_stack(self):
            self._installed = False

    def _give_up(self, error: Exception) -> None:
        self.is_over = True
        self._on_error(error)

    def _check_inputs(self, _caller: FrameType, _func: Any, args: Any, kwargs: Any) -> list[torch.Tensor] | None:
        """Return an operation's tensors, and stop following if one of them has escaped the mode."""
        if self._is_paused():
            return None
        inputs = list(batches.tensors((args, kwargs)))
        if self._batches_followed > 1:  # in the first step, every tensor is new to the mode
            self.is_over = any(map(self._changed_unseen, inputs))
        return inputs

    def _changed_unseen(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor was made or changed without passing through the mode, and so may hold a batch's values."""
        if tensor in self._derived:
            return False
        return bool(self._versions.get(tensor) != _version(tensor))

    def _propagate(
        self, _caller: FrameType, func: Any, args: Any, _kwargs: Any, inputs: list[torch.Tensor], result: Any
    ) -> None:
        """Note an operation's tensors, and mark its outputs as derived from a batch if an input is."""
        outputs = list(batches.tensors(result))
        for tensor in inputs + outputs:
            self._versions[tensor] = _version(tensor)
        if not any(tensor in self._derived for tensor in inputs):
            return
        if self._escapes(func, args, outputs):
            self.is_over = True
        self._mark_derived(outputs)

    def _escapes(self, func: Any, args: Any, outputs: list[torch.Tensor]) -> bool:
        """Whether an operation on a batch has put its values where they cannot be followed."""
        if not outputs:  # such as into a Python number or a NumPy array
            return getattr(func, "__name__", "") not in _METADATA
        if not args:
            return False
        target = args[0]
        in_place = any(output is target for output in outputs)
        return in_place and target not in self._derived  # other tensors may share the target's memory

    def _mark_derived(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            self._derived[tensor] = True

    def _any_derived(self, values: Any) -> bool:
        return any(tensor in self._derived for tensor in batches.tensors(values))


def _version(tensor: torch.Tensor) -> int:
    """Count a tensor's changes in place, except an optimizer's changes to a parameter."""
    with batches.without_subclass_code():
        if tensor.requires_grad or tensor.is_inference():  # an inference tensor has no counter
            return 0
        return int(tensor._version)


def _conflicts_with_mode(model: torch.nn.Module) -> bool:
    """A mode cannot see into compiled code or TorchScript, and it turns off attention's fast path for inference."""
    if guard.is_compiled(model):
        return True
    for module in module_tree.submodules(model):
        if isinstance(module, torch.jit.ScriptModule):
            return True
        if isinstance(module, torch.nn.MultiheadAttention) and not module.training:
            return True
    return False
