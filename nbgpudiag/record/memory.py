"""One GPU's memory, divided among its owners, as frozen dataclasses."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from nbgpudiag.record.vocabulary import PlainStrEnum

FREE_CALL = "import nbgpudiag; nbgpudiag.free_memory()"  # `%load_ext` does not bind the name


class OwnerKind(PlainStrEnum):
    """What holds memory. Owners are listed in the order of these members."""

    # Allocated by PyTorch
    WEIGHTS = "weights"  # parameters and buffers
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer state"
    ACTIVATIONS = "activations"  # what a step holds, its temporary results included
    VARIABLE = "variable"
    TRACEBACKS = "old tracebacks"
    OUTPUT_HISTORY = "output history"
    UNNAMED = "unnamed tensors"  # in a library's globals, or awaiting the garbage collector
    UNTRACED = "untraced"  # held by native code, such as cuBLAS's workspace, or beyond the search's budget
    # The rest of the card
    CACHE = "PyTorch's cache"
    CONTEXT = "CUDA and other libraries"  # in this process
    OTHER_PROCESSES = "other processes"
    OUTSIDE = "outside PyTorch"  # the last two together, where NVML cannot tell them apart


@dataclass(frozen=True)
class MemoryOwner:
    """Bytes that one owner holds. A storage that several share belongs to only one of them."""

    kind: OwnerKind
    bytes: int
    name: str | None = None  # of a variable, or a path from one such as `self.outputs`
    counted: bool = True  # false for a remainder or an estimate
    graph_bytes: int = 0  # of `bytes`, what autograd has saved for a backward pass
    grows: bool = False
    leftover: bool = False  # an earlier cell left it, and this one does not use it
    held_by: tuple[str, ...] = ()  # the notebook's variables that must all go before it is freed
    made_at: str | None = None  # the line that assigns a leftover, such as "Cell 3, line 2"

    @property
    def label(self) -> str:
        """Such as "weights", "outputs" or "gradients of model"."""
        if self.kind == OwnerKind.VARIABLE:
            return self.name or "other variables"
        return f"{self.kind} of {self.name}" if self.name else str(self.kind)


@dataclass(frozen=True)
class GpuMemory:
    """The model's GPU when the run ran out of memory, at the run's peak, or `now` for the kernel as it stands."""

    gpu: int  # PyTorch's index
    moment: Literal["failure", "peak", "now"]
    owners: tuple[MemoryOwner, ...] = ()
    total_bytes: int | None = None  # the card's size
    limit_bytes: int | None = None  # what `set_per_process_memory_fraction` allows, if that is less
    allocated_bytes: int | None = None  # held by tensors at that moment
    start_bytes: int | None = None  # held by tensors when the run began
    peak_bytes: int | None = None  # the most that tensors held in this run
    peak_is_exact: bool = True  # or else a lower bound, as an earlier cell's higher peak hid all but a few steps
    fixed_bytes: int | None = None  # of the allocated bytes, those that do not grow with the batch
    # The rest. After a failure the step needed more; at a peak this includes the gradients, to be on the safe side.
    batch_bytes: int | None = None
    batch_size: int | None = None  # the samples in the step that failed, or else in the largest step
    largest_batch_shape: tuple[int, ...] = ()  # of the largest input seen; only some steps are looked at
    grown_bytes: int = 0  # the rise from step to step, without gradients and optimizer state
    evaluation_graph_bytes: int = 0  # saved by autograd in a failed pass that no backward pass was to follow
    other_pids: tuple[int, ...] = ()  # the other processes on the card, with the largest first

    def bytes_of(self, *kinds: OwnerKind) -> int:
        """Add up the owners of these kinds."""
        return sum(owner.bytes for owner in self.owners if owner.kind in kinds)

    @property
    def state_bytes(self) -> int:
        """What training needs at any batch size: the weights, their gradients and the optimizer's state."""
        return self.bytes_of(OwnerKind.WEIGHTS, OwnerKind.GRADIENTS, OwnerKind.OPTIMIZER)

    @property
    def outside_bytes(self) -> int:
        """What is in use outside this process's PyTorch allocator."""
        return self.bytes_of(OwnerKind.CONTEXT, OwnerKind.OTHER_PROCESSES, OwnerKind.OUTSIDE)

    @property
    def room_bytes(self) -> int | None:
        """The most that PyTorch's allocator can have."""
        if self.total_bytes is None:
            return None
        return min(self.total_bytes - self.outside_bytes, self.limit_bytes or self.total_bytes)

    @property
    def used_bytes(self) -> int:
        """What all the owners hold together."""
        return sum(owner.bytes for owner in self.owners)


def deletion_line(owners: Iterable[MemoryOwner]) -> str | None:
    """The `del` statement that lets go of these owners, or None if no variable of the notebook's holds them."""
    names = dict.fromkeys(name for owner in owners for name in owner.held_by)
    return f"del {', '.join(names)}" if names else None
