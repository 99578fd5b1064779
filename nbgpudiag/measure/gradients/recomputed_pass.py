"""The time and the memory of the recomputations in one backward pass."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from nbgpudiag.measure.data import batches
from nbgpudiag.measure.gradients import graph
from nbgpudiag.measure.memory import storages
from nbgpudiag.measure.timing.timed_parts import TimedParts
from nbgpudiag.runtime import allocator, passive


class RecomputedPass:
    """Adds up what each recomputation leaves in memory, all of which would be there at once without checkpointing."""

    def __init__(self, input_elements: int, gpu: int | None, now: Callable[[], float]) -> None:
        self.input_elements = input_elements  # of the first checkpoint, by which passes are compared
        self.timer = TimedParts(gpu, now)
        self.checkpoints = 0
        self.saved_bytes: int | None = 0
        self._depth = 0  # a recomputation may need that of an outer checkpoint
        self._allocated_bytes: int | None = None

    def begin(self) -> None:
        """A recomputation begins."""
        self._depth += 1
        if self._depth == 1:
            self._allocated_bytes = self._read_allocator()
            self.timer.start()

    def end(self, find_saved: Callable[[], Iterable[torch.Tensor]], weights: Collection[int]) -> None:
        """It has ended. The CPU's allocator keeps no count, so there what it saved is added up, but for `weights`."""
        self._depth -= 1
        if self._depth:
            return
        self.timer.stop()
        self.checkpoints += 1
        if self.timer.gpu is None:
            blocks = storage_sizes(find_saved())
            added_bytes = sum(size for address, size in blocks.items() if address not in weights) if blocks else None
        else:
            before = self._allocated_bytes
            after = self._read_allocator()
            added_bytes = None if before is None or after is None else max(0, after - before)
        if added_bytes is None or self.saved_bytes is None:
            self.saved_bytes = None
        else:
            self.saved_bytes += added_bytes

    def _read_allocator(self) -> int | None:
        gpu = self.timer.gpu
        stats = None if gpu is None else allocator.read_stats(gpu)
        return stats.allocated_bytes if stats else None


def saved_for(outputs: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors that the graph of these outputs has saved. An older PyTorch shows none."""
    for node in graph.find_users(batches.tensors(outputs)) or ():
        yield from (saved for saved in storages.saved_by(node) if passive.is_a(saved, torch.Tensor))


def storage_sizes(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
    """Return the bytes of these tensors' storages by address. Sparse tensors and subclasses have no single one."""
    sizes = {}
    with batches.without_subclass_code():
        for tensor in tensors:
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                sizes[storage.data_ptr()] = storage.nbytes()
    return sizes
