"""GPU memory in the process as it stands, with no run: who holds it, and letting go of what nobody needs."""

from __future__ import annotations

import gc

import torch

from nbgpudiag.measure.memory import owners
from nbgpudiag.measure.memory.card import count_cards, read_card
from nbgpudiag.measure.memory.census import THOROUGH_BUDGET, Census
from nbgpudiag.measure.memory.walk import Root, Walker
from nbgpudiag.record.memory import GpuMemory, MemoryOwner, OwnerKind
from nbgpudiag.runtime import allocator, cuda, shell_memory


def measure_now() -> list[GpuMemory]:
    """Describe the GPUs that this process uses, or else all that it may use. This never sets CUDA up."""
    indexes = cuda.used_devices() or range(count_cards())
    return [_measure(index) for index in indexes]


def _measure(index: int) -> GpuMemory:
    stats = allocator.read_stats(index)
    card = read_card(index, stats.reserved_bytes if stats else None)
    found = list(card.owners)
    if cuda.has_context(index):
        census = Census(index, THOROUGH_BUDGET, shell_memory.main_namespace())
        census.count_variables(leftover=False)
        census.count_shell()
        if stats:
            census.count_unnamed(stats.allocated_bytes)
            found.append(owners.untraced(census, stats.allocated_bytes))
            found.append(MemoryOwner(OwnerKind.CACHE, stats.reserved_bytes - stats.allocated_bytes))
        found += census.owners()
    return GpuMemory(
        index,
        "now",
        owners.arrange(found),
        total_bytes=card.total_bytes,
        allocated_bytes=stats.allocated_bytes if stats else None,
        other_pids=card.other_pids,
    )


def release() -> int:
    """Forget old errors and the outputs that hold GPU memory, and return the bytes of the tensors that this frees."""
    indexes = cuda.used_devices()
    before_bytes = _allocated_bytes(indexes)
    shell_memory.forget_errors()
    unwanted = _find_outputs_on(indexes)
    shell_memory.forget_outputs(lambda value: id(value) in unwanted)
    gc.collect()  # an exception and its frames refer to each other
    freed_bytes = before_bytes - _allocated_bytes(indexes)
    if indexes:
        torch.cuda.empty_cache()
    return max(0, freed_bytes)


def _allocated_bytes(indexes: list[int]) -> int:
    return sum(stats.allocated_bytes for stats in map(allocator.read_stats, indexes) if stats)


def _find_outputs_on(indexes: list[int]) -> set[int]:
    """The ids of the values in the output history that hold memory on these GPUs."""
    found: set[int] = set()
    for index in indexes:
        roots = {id(value): Root.of("", value, named=False) for value in shell_memory.outputs()}
        Walker(index, THOROUGH_BUDGET, shell_memory.main_namespace()).walk(list(roots.values()), separately=True)
        found.update(address for address, root in roots.items() if root.holds)
    return found
