"""Counting the tensor operations of one step, with a torch function mode that passes each one on unchanged."""

from __future__ import annotations

import time
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

import torch

from nbgpudiag.measure.data import batches
from nbgpudiag.measure.data.observing_mode import ObservingMode
from nbgpudiag.measure.model import dynamo
from nbgpudiag.measure.model.call_tree import CallTree, Operation
from nbgpudiag.runtime import function_modes, passive
from nbgpudiag.runtime.guard import guarded, skipped
from nbgpudiag.runtime.patches import Patches

MAX_OPERATIONS = 20_000  # bounds the cost to about half a second, in a step that takes about as long
# Reading these is no work on a tensor. `__get__` and `__set__` stand for attributes, such as `shape` and `grad`.
_METADATA = frozenset({"__get__", "__set__", "size", "dim", "numel", "__len__"})

_overrides: Any = torch.overrides
_graph_nodes_made = torch._C._autograd._get_sequence_nr


class OperationCounter(ObservingMode):
    """Fills `tree` between `start` and `finish`, which one thread must call. `is_loading` tells when a loader runs."""

    def __init__(self, is_loading: Callable[[], bool], on_error: Callable[[Exception], None]) -> None:
        super().__init__(self._prepare_operation, self._note_operation, on_error)
        self.tree = CallTree()
        self.cost_s = 0.0
        self.met_compiled_code = False  # and stopped there, since that code would be compiled again for the mode
        self._is_loading = is_loading
        self._thread = get_ident()
        self._make_way = guarded(self._make_way_for_compiled_code, on_error)
        self._patches = Patches()
        self._push_mode = _overrides._push_mode
        self._has_torch_function = _overrides.has_torch_function
        self._parameter_read: int | None = None  # the id of one whose `data` or `grad` the next operation may get

    @property
    def is_complete(self) -> bool:
        """Whether no operation was left out for the limit's sake."""
        return self.tree.operations < MAX_OPERATIONS

    def start(self) -> None:
        self._patches.set(_overrides, "has_torch_function", self._has_torch_function_without_mode)
        self._patches.set(_overrides, "_push_mode", self._push_unless_finished)
        dynamo.on_entering_compiled_code(self._patches, self._make_way)
        self._push_mode(self)

    def finish(self, within_loop: bool = False) -> None:
        """Stop counting, and leave the stack of modes. Safe to repeat.

        `within_loop`, this may be called from a function that the mode handles, such as `backward`. PyTorch has then
        taken the mode off the stack, and the patches stay until it tries to put it back.
        """
        self.is_over = True
        self.tree.release()
        if function_modes.leave_stack(self) or not within_loop:
            self._patches.undo()

    def _make_way_for_compiled_code(self) -> None:
        if get_ident() == self._thread:
            self.met_compiled_code = True
            self.finish(within_loop=True)

    def _prepare_operation(self, caller: FrameType, *_: Any) -> int | None:
        """Returns the number of autograd's nodes so far."""
        if get_ident() != self._thread:
            return None
        began = time.perf_counter()
        self.tree.release_returned(caller)
        self.cost_s += time.perf_counter() - began
        return _graph_nodes_made()

    def _note_operation(
        self, caller: FrameType, func: Any, args: Any, _kwargs: Any, nodes_before: int, result: Any
    ) -> None:
        if self._is_loading():
            return
        began = time.perf_counter()
        if getattr(func, "__name__", "") in _METADATA:
            if args and type(args[0]) is torch.nn.Parameter:
                self._parameter_read = id(args[0])
            return
        with batches.without_subclass_code():
            operation = _describe(args, result, _graph_nodes_made() - nodes_before)
        if operation:
            self.tree.add(caller, operation._replace(parameter=operation.parameter or self._parameter_read))
        self._parameter_read = None
        if not self.is_complete:
            self.finish(within_loop=True)
        self.cost_s += time.perf_counter() - began

    @skipped
    def _has_torch_function_without_mode(self, values: Any) -> bool:
        """Attention leaves its fast path for inference if this is true, and would then round differently."""
        if _overrides._get_current_function_mode() is not self:
            return bool(self._has_torch_function(values))
        _overrides._pop_mode()
        try:
            return bool(self._has_torch_function(values))
        finally:
            self._push_mode(self)

    @skipped
    def _push_unless_finished(self, mode: Any) -> None:
        if mode is self and self.is_over:
            self._patches.undo()
        else:
            self._push_mode(mode)


def _describe(args: Any, result: Any, graph_nodes: int) -> Operation | None:
    """None for a call that involves no tensor, such as switching gradients off."""
    inputs = [value for value in args if passive.is_a(value, torch.Tensor)]
    outputs = result if type(result) is tuple else (result,)
    subject = next((value for value in (*outputs[:1], *inputs) if passive.is_a(value, torch.Tensor)), None)
    if subject is None:
        return None
    parameter = next((value for value in inputs if type(value) is torch.nn.Parameter), None)
    return Operation(
        shape=tuple(batches.shape_of(subject) or ()),
        on_gpu=passive.attribute(subject, "is_cuda") is True,
        graph_nodes=graph_nodes,
        parameter=None if parameter is None else id(parameter),
        is_layer=len(inputs) > 1 and any(_is_computed(value) for value in inputs if value is not result),
    )


def _is_computed(tensor: torch.Tensor) -> bool:
    return passive.attribute(tensor, "is_leaf") is False
