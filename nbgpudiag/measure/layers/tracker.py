"""Following which module is at work, in the forward and the backward pass.

Autograd numbers its nodes in the order in which a thread makes them. So the numbers at each module's start and end tell
whose every node is, whatever the module returns or changes in place, and a hook on the node tells when it runs.
"""

from __future__ import annotations

import sys
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nbgpudiag.measure import autograd_graph
from nbgpudiag.measure.hooks.install import RUN_BACKWARD
from nbgpudiag.measure.layers.timeline import LOSS, MEASURING, OPTIMIZER, OTHER, Owner, Stopwatch, Timeline
from nbgpudiag.runtime import user_code
from nbgpudiag.runtime.patches import Patches

CALIBRATION_CALLS = 200  # about a millisecond in all, which any clock resolves
NO_BACKWARD_PASS = -1  # as the id of the thread's graph task

_next_node_number = torch._C._autograd._get_sequence_nr
_graph_task = torch._C._current_graph_task_id
OnGraph = Callable[[list[tuple[Any, Owner]]], None]


class _NodeOwners:
    """Whose the nodes are that one thread has made in this step."""

    def __init__(self) -> None:
        self.first_numbers: list[int] = []
        self.module_ids: list[int | None] = []

    def covers(self, number: int) -> bool:
        return bool(self.first_numbers) and self.first_numbers[0] <= number < self.first_numbers[-1]

    def owner_of(self, number: int) -> Owner:
        module_id = self.module_ids[bisect_right(self.first_numbers, number) - 1]
        return LOSS if module_id is None else Owner("backward", module_id)


class Tracker:
    """Keeps `owner` up to date between `begin` and `end`. At other times its patches only pass calls on."""

    def __init__(self) -> None:
        self.owner = OTHER
        self.modules: dict[int, torch.nn.Module] = {}  # all that were called, held so that each id stays its own
        self.callers: dict[int, int | None] = {}  # the module that first called each
        self.variables: dict[str, torch.nn.Module] = {}  # the modules that the user's code had at hand meanwhile
        self.calls: Counter[int] = Counter()  # in the step under way
        self._thread: int | None = None
        self._timeline: Timeline | None = None
        self._on_graph: OnGraph | None = None
        self._node_owners: dict[int, _NodeOwners] = {}  # by thread
        self._in_optimizer = False
        self._differentiates_backward = False

    def install(self, patches: Patches, stack: ExitStack) -> None:
        """Patch PyTorch. Do so before the cell starts, since a step begins within a module's call that is under way."""
        call: Callable[..., Any] = torch.nn.Module._call_impl
        run_backward = getattr(torch.autograd, RUN_BACKWARD)

        def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self._thread is None:
                return call(module, *args, **kwargs)
            return self._follow_call(call, module, args, kwargs)

        patches.set(torch.nn.Module, "_call_impl", call_module)
        patches.set(torch.autograd, RUN_BACKWARD, partial(self._follow_backward, run_backward))
        stack.enter_context(register_optimizer_step_pre_hook(partial(self._note_optimizer, True)))
        stack.enter_context(register_optimizer_step_post_hook(partial(self._note_optimizer, False)))
        stack.callback(self.end)

    def begin(self, timeline: Timeline | None, on_graph: OnGraph | None = None) -> None:
        """Follow the step that begins now. `on_graph` is shown the nodes of each backward pass, with their owners."""
        self._thread = get_ident()
        self._timeline = timeline
        self._on_graph = on_graph
        self._node_owners = {}
        self.calls = Counter()
        self.owner = OTHER

    def end(self) -> None:
        self._thread = None
        self._timeline = None
        self._on_graph = None

    def is_recomputing(self) -> bool:
        """Whether checkpointing is repeating a forward pass, be it of a module or of a plain function."""
        if self.owner.part == "recompute":
            return True
        return _graph_task() != NO_BACKWARD_PASS and torch.is_grad_enabled() and not self._differentiates_backward

    def _switch(self, owner: Owner) -> None:
        self.owner = owner
        thread = get_ident()
        nodes = self._node_owners.get(thread) or self._node_owners.setdefault(thread, _NodeOwners())
        nodes.first_numbers.append(_next_node_number())
        nodes.module_ids.append(owner.module_id)
        if self._timeline:
            self._timeline.mark(owner)

    def _follow_call(self, call: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        in_backward = _graph_task() != NO_BACKWARD_PASS
        if not in_backward and get_ident() != self._thread:
            return call(module, *args, **kwargs)
        caller = self.owner
        module_id = id(module)
        if module_id not in self.modules:
            self._add_module(module, caller)
        if not in_backward:
            self.calls[module_id] += 1
        first_number = _next_node_number()
        self._switch(Owner("recompute" if in_backward else "forward", module_id))
        try:
            return call(module, *args, **kwargs)
        finally:  # checkpointing ends a recomputation early by raising
            awaits_loss = caller.module_id is None and _next_node_number() > first_number
            self._switch(LOSS if awaits_loss else caller)

    def _add_module(self, module: torch.nn.Module, caller: Owner) -> None:
        self.modules[id(module)] = module
        self.callers[id(module)] = caller.module_id
        if caller.module_id is None:
            for name, value in user_code.variables_in_use(sys._getframe()).items():
                if issubclass(type(value), torch.nn.Module):
                    self.variables.setdefault(name, value)

    def _follow_backward(self, run_backward: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_nested = _graph_task() != NO_BACKWARD_PASS  # reentrant checkpointing starts one within another
        if self._thread is None or not (is_nested or get_ident() == self._thread):
            return run_backward(outputs, *args, **kwargs)
        caller = self.owner
        self._switch(MEASURING)
        self._hook_graph(outputs, is_nested)
        if not is_nested:
            _gradients, _keeps_graph, self._differentiates_backward, *_ = args
        self._switch(caller)
        try:
            return run_backward(outputs, *args, **kwargs)
        finally:
            is_within_step = is_nested or caller.module_id is not None or self._differentiates_backward
            self._switch(caller if is_within_step else self._between_passes())

    def _hook_graph(self, outputs: Any, is_nested: bool) -> None:
        """Hook each node behind these tensors or gradient edges.

        A node that adds to a weight's gradient gets no hook. It runs right after the one that made that gradient.
        """
        roots = [output.grad_fn if isinstance(output, torch.Tensor) else output.node for output in outputs]
        nodes = autograd_graph.find_sources(roots)
        owned = [(node, self._owner_of(node)) for node in nodes if not autograd_graph.is_weight(node)]
        for node, owner in owned:
            node.register_prehook(partial(self._before_node, owner))
        if self._on_graph and not is_nested:
            self._on_graph(owned)

    def _owner_of(self, node: Any) -> Owner:
        """Each thread counts for itself. A node is another thread's only where a backward pass is differentiated."""
        number = node._sequence_nr()
        for nodes in (self._node_owners[get_ident()], *self._node_owners.values()):
            if nodes.covers(number):
                return nodes.owner_of(number)
        return LOSS

    def _before_node(self, owner: Owner, _gradients: Any) -> None:
        if owner != self.owner and self._thread is not None:
            self._switch(owner)

    def _note_optimizer(self, is_running: bool, *_: Any) -> None:
        self._in_optimizer = is_running
        if get_ident() == self._thread:
            self._switch(self._between_passes())

    def _between_passes(self) -> Owner:
        """Lightning and L-BFGS run both passes within the optimizer's step."""
        return OPTIMIZER if self._in_optimizer else OTHER


def mark_cost_s(stopwatch: Stopwatch) -> float:
    """Measure the least that the host spends on one mark, with a module that does nothing."""
    tracker = Tracker()
    module = torch.nn.Identity()
    tracker.modules[id(module)] = module
    tracker.begin(Timeline(stopwatch, OTHER))
    began = time.thread_time()
    for _ in range(CALIBRATION_CALLS):
        tracker._follow_call(id, module, (), {})
    return (time.thread_time() - began) / (2 * CALIBRATION_CALLS)
