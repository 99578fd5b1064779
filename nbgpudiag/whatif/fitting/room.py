"""The GPU memory that a cell will have when it is run again in this kernel."""

from __future__ import annotations

import dis
from collections.abc import Collection
from dataclasses import dataclass

from nbgpudiag.measure.memory import kernel
from nbgpudiag.record.memory import MemoryOwner, OwnerKind
from nbgpudiag.runtime import allocator
from nbgpudiag.sandbox.exceptions import Refused
from nbgpudiag.sandbox.state.cell_start import CellStart
from nbgpudiag.sandbox.state.reach import replaced_by

MARGIN_SHARE = 0.02  # a rerun is denied this much, since the kernel's tensors lie elsewhere and leave other gaps
NEGLIGIBLE_SHARE = 0.01  # of the room; old results below this are not worth a rerun of their own
_IN_NO_COPY = (OwnerKind.TRACEBACKS, OwnerKind.OUTPUT_HISTORY, OwnerKind.UNNAMED)


@dataclass(frozen=True)
class Room:
    """What PyTorch can have on one GPU, and what the kernel holds of that."""

    gpu: int
    bytes: int
    held: tuple[MemoryOwner, ...]  # throughout the cell; a rerun's copy has those of them that the cell uses
    old_results: tuple[MemoryOwner, ...]  # such as the failed step's `loss`: held until the cell assigns to them

    def leftover_bytes(self, copied: Collection[str]) -> int:
        """Return what the kernel holds besides the variables with these names."""
        return sum(owner.bytes for owner in self.held if not any(name in copied for name in owner.held_by))

    def allowed_bytes(self, copied: Collection[str]) -> int:
        """Return what a rerun may use that has a copy of these variables."""
        return max(0, round((1 - MARGIN_SHARE) * self.bytes) - self.leftover_bytes(copied))


def measure_room(gpu: int, start: CellStart) -> Room:
    """Look at the kernel as it stands. Raises Refused if the GPU or the allocator gives no figures."""
    memory = next((one for one in kernel.measure_now() if one.gpu == gpu), None)
    if memory is None or not memory.room_bytes or not memory.total_bytes or memory.allocated_bytes is None:
        raise Refused("The GPU's allocator gives no figures, so what fits cannot be measured. Try it by hand.")
    room_bytes = min(memory.room_bytes, round(allocator.allowed_share(gpu) * memory.total_bytes))
    owners = [owner for owner in memory.owners if owner.held_by or owner.kind in _IN_NO_COPY]
    assigned = _assigned_afresh(start)
    old_results = [owner for owner in owners if owner.held_by and assigned.issuperset(owner.held_by)]
    held = [owner for owner in owners if owner not in old_results]
    if sum(owner.bytes for owner in old_results) < NEGLIGIBLE_SHARE * room_bytes:
        old_results = []
    return Room(gpu, room_bytes, tuple(held), tuple(old_results))


def _assigned_afresh(start: CellStart) -> set[str]:
    """Return the variables that the cell assigns to without reading their old values."""
    stored = {op.argval for op in dis.get_instructions(start.code) if op.opname in ("STORE_NAME", "STORE_GLOBAL")}
    return stored - replaced_by(start.code)
