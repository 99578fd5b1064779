"""Telling apart the reasons for which a GPU runs out of memory."""

from __future__ import annotations

import math

from nbgpudiag.record.memory import GpuMemory, OwnerKind
from nbgpudiag.record.model import Record
from nbgpudiag.record.totals import whole
from nbgpudiag.record.vocabulary import PlainStrEnum

# Of the card. Whatever holds less could not have kept a step from fitting that was not nearly too large itself.
MIN_SHARE = 0.2
MAX_CONTEXT_BYTES = 2**30  # CUDA's context with its libraries' kernels, which no process can do without
USABLE_MEMORY_SHARE = 0.8  # of the GPU's, which a step may fill; the rest is for fragmentation


class MemoryCause(PlainStrEnum):
    """Why the GPU ran out of memory. docs/memory.md gives the evidence for each cause."""

    TOO_LARGE = "too-large"
    GROWTH = "growth"
    EVALUATION_GRAPH = "evaluation-graph"
    LEFTOVERS = "leftovers"
    OTHER_PROCESS = "other-process"
    FRAGMENTATION = "fragmentation"
    UNKNOWN = "unknown"


_CURED_BY_A_SMALLER_STEP = (
    MemoryCause.TOO_LARGE,
    MemoryCause.LEFTOVERS,
    MemoryCause.OTHER_PROCESS,
    MemoryCause.FRAGMENTATION,
)


def find_cause(record: Record) -> MemoryCause:
    """Return why memory ran out. A cause must hold a fair share of the card, and enough for the failed request."""
    memory = record.memory
    if memory is None or memory.moment != "failure" or not memory.total_bytes or record.failure is None:
        return MemoryCause.UNKNOWN
    enough_bytes = max(MIN_SHARE * (memory.limit_bytes or memory.total_bytes), missing_bytes(record) or 0)
    sufficient = {cause: held for cause, held in avoidable_bytes(memory).items() if held >= enough_bytes}
    if MemoryCause.EVALUATION_GRAPH in sufficient:  # graphs that an evaluation collects are growth too
        sufficient.pop(MemoryCause.GROWTH, None)
    if sufficient:
        return max(sufficient, key=sufficient.__getitem__)
    # The allocator keeps no figures, or a library's error came with the card far from full.
    is_unexplained = record.failure.requested_bytes is None and memory.used_bytes < (1 - MIN_SHARE) * memory.total_bytes
    if memory.allocated_bytes is None or is_unexplained:
        return MemoryCause.UNKNOWN
    return MemoryCause.TOO_LARGE


def missing_bytes(record: Record) -> int | None:
    """Return by how much the failed request exceeded the free memory."""
    requested_bytes = record.failure.requested_bytes if record.failure else None
    free = free_bytes(record.memory) if record.memory else None
    if requested_bytes is None or free is None:
        return None
    return max(0, requested_bytes - free)


def free_bytes(memory: GpuMemory) -> int | None:
    """Return what PyTorch could still have reserved."""
    if memory.room_bytes is None or memory.allocated_bytes is None:
        return None
    return max(0, memory.room_bytes - memory.allocated_bytes - memory.bytes_of(OwnerKind.CACHE))


def avoidable_bytes(memory: GpuMemory) -> dict[MemoryCause, int]:
    """Return the bytes that each cause holds, which a step of the same size could do without."""
    own_libraries_bytes = memory.bytes_of(OwnerKind.CONTEXT, OwnerKind.OUTSIDE)
    foreign_bytes = memory.bytes_of(OwnerKind.OTHER_PROCESSES) + max(0, own_libraries_bytes - MAX_CONTEXT_BYTES)
    if memory.limit_bytes and memory.room_bytes == memory.limit_bytes:  # the process's own limit came first
        foreign_bytes = 0
    return {
        MemoryCause.EVALUATION_GRAPH: memory.evaluation_graph_bytes,
        MemoryCause.GROWTH: memory.grown_bytes,
        MemoryCause.LEFTOVERS: _leftover_bytes(memory),
        MemoryCause.OTHER_PROCESS: foreign_bytes,
        MemoryCause.FRAGMENTATION: memory.bytes_of(OwnerKind.CACHE),
    }


def _leftover_bytes(memory: GpuMemory) -> int:
    """Return the bytes that earlier cells left.

    Tensors without a name count as far as they can have been there before the run.
    """
    named_bytes = sum(owner.bytes for owner in memory.owners if owner.leftover)
    in_use = (OwnerKind.WEIGHTS, OwnerKind.VARIABLE)
    in_use_bytes = sum(owner.bytes for owner in memory.owners if owner.kind in in_use and not owner.leftover)
    unexplained_bytes = max(0, (memory.start_bytes or 0) - named_bytes - in_use_bytes)
    return named_bytes + min(unexplained_bytes, memory.bytes_of(OwnerKind.UNNAMED))


def ran_out(record: Record) -> bool:
    """Whether the run ended because the GPU's memory ran out."""
    return record.failure is not None and record.failure.out_of_memory


def smaller_step_helps(record: Record) -> bool:
    """Whether the run ran out of memory in a way that fewer activations may cure."""
    memory = record.memory
    if find_cause(record) not in _CURED_BY_A_SMALLER_STEP or memory is None or record.failure is None:
        return False
    if record.failure.phase in ("transfer", "optimizer") or not whole(record).steps:
        return False
    return memory.state_bytes < USABLE_MEMORY_SHARE * (memory.room_bytes or math.inf)
