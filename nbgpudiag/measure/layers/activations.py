"""What autograd has saved for a step's backward passes, by the module that saved it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch

from nbgpudiag.measure.layers.timeline import Owner
from nbgpudiag.measure.layers.tracker import Tracker
from nbgpudiag.measure.memory import storages
from nbgpudiag.runtime import passive

CAN_BE_READ = hasattr(torch._C._autograd.SavedTensor, "data")  # older versions can only unpack, which recomputes


class SavedActivations:
    """Fills `by_owner` with bytes, from the graphs of one step."""

    def __init__(self, tracker: Tracker, device: torch.device) -> None:
        self.by_owner: Counter[Owner] = Counter()
        self._tracker = tracker
        self._device = device
        self._seen_nodes: set[int] = set()  # by number, since a graph may be kept for a second backward pass

    def add_graph(self, nodes: list[tuple[Any, Owner]]) -> None:
        """Add what these nodes have saved.

        Each byte belongs to the first to save it. Of a slice, only the slice counts: the rest may be a data set.
        """
        uncounted_bytes = dict.fromkeys(self._addresses_of_weights(), 0)  # by a storage's address
        seen_views: set[tuple[int, int]] = set()
        for node, owner in sorted(nodes, key=lambda pair: pair[0]._sequence_nr()):
            if node._sequence_nr() in self._seen_nodes:
                continue
            self._seen_nodes.add(node._sequence_nr())
            for tensor in filter(self._has_memory, _saved_tensors(node)):
                view = (tensor.data_ptr(), tensor.nbytes)
                if view in seen_views:
                    continue
                seen_views.add(view)
                storage = tensor.untyped_storage()
                left_bytes = uncounted_bytes.get(storage.data_ptr(), storage.nbytes())
                new_bytes = min(left_bytes, tensor.nbytes)
                uncounted_bytes[storage.data_ptr()] = left_bytes - new_bytes
                self.by_owner[owner] += new_bytes

    def _addresses_of_weights(self) -> Iterator[int]:
        """A module may use the weights of one that is never called, as attention does with its output projection."""
        outermost = [module for key, module in self._tracker.modules.items() if self._tracker.callers[key] is None]
        for module in (*outermost, *self._tracker.variables.values()):
            for weight in filter(self._has_memory, (*module.parameters(), *module.buffers())):
                yield weight.untyped_storage().data_ptr()

    def _has_memory(self, value: object) -> bool:
        """Whether this is a dense tensor on the model's device. A subclass may only wrap others."""
        if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
            return False
        return value.device == self._device and torch._C._has_storage(value) and not value.is_nested


def _saved_tensors(node: Any) -> Iterator[Any]:
    random_state = passive.attributes(node).get("fwd_cpu_state")  # of a reentrant checkpoint
    for saved in storages.saved_by(node):
        if isinstance(saved, FunctionType):
            yield from _checkpoint_inputs(saved)
        elif saved is not random_state:
            yield saved


def _checkpoint_inputs(unpack_hook: FunctionType) -> Iterator[Any]:
    """A non-reentrant checkpoint keeps its inputs outside the graph, where only its hook refers to them."""
    if unpack_hook.__module__ != "torch.utils.checkpoint":
        return
    for cell in unpack_hook.__closure__ or ():
        for argument in passive.attribute(cell.cell_contents, "saved_args") or ():
            if isinstance(argument, torch._C._autograd.SavedTensor):
                yield argument.data  # type: ignore[attr-defined]
        input_saver = passive.attribute(cell.cell_contents, "input_saver")  # an older PyTorch saves them in its node
        if isinstance(input_saver, torch.Tensor) and input_saver.grad_fn:
            yield from storages.saved_by(input_saver.grad_fn)
