"""Turning the counted owners into a list that adds up to the allocator's own figures."""

from __future__ import annotations

from dataclasses import replace

from nbgpudiag.measure.memory.census import Census, find_assignment
from nbgpudiag.record.memory import MemoryOwner, OwnerKind

MAX_NAMED = 12  # keeps a record small; the variables beyond these are added up

_ORDER = list(OwnerKind)
_MODEL_STATE = (OwnerKind.WEIGHTS, OwnerKind.OPTIMIZER)


def untraced(census: Census, allocated_bytes: int) -> MemoryOwner:
    """What is allocated now, and was not found."""
    return MemoryOwner(OwnerKind.UNTRACED, max(0, allocated_bytes - census.counted_bytes), counted=False)


def merge_step_results(owners: list[MemoryOwner], census: Census) -> list[MemoryOwner]:
    """Count variables such as `loss` and `output`, which hold the step's own graph, as activations."""

    def is_step_result(owner: MemoryOwner) -> bool:
        is_plain_variable = owner.kind == OwnerKind.VARIABLE and not owner.grows and not owner.leftover
        return is_plain_variable and census.in_graph_bytes[owner.name] > owner.bytes / 2

    merged = [owner for owner in owners if owner.kind == OwnerKind.ACTIVATIONS or is_step_result(owner)]
    activations = MemoryOwner(
        OwnerKind.ACTIVATIONS,
        sum(owner.bytes for owner in merged),
        graph_bytes=sum(owner.graph_bytes for owner in merged),
    )
    return [activations, *(owner for owner in owners if owner not in merged)]


def restore_model_state(owners: list[MemoryOwner], census: Census, in_loop: Census | None) -> list[MemoryOwner]:
    """Use the count made in the loop if the model has left the GPU: Lightning moves it, and a function frees it."""
    if in_loop is None or census.bytes_of(OwnerKind.WEIGHTS) >= in_loop.bytes_of(OwnerKind.WEIGHTS):
        return owners
    restored = [MemoryOwner(kind, max(census.bytes_of(kind), in_loop.bytes_of(kind))) for kind in _MODEL_STATE]
    return [*restored, *(owner for owner in owners if owner.kind not in _MODEL_STATE)]


def fill_up(owners: list[MemoryOwner], allocated_bytes: int) -> list[MemoryOwner]:
    """Add the activations that were freed before the count, so that the owners hold exactly `allocated_bytes`.

    If they hold too much, some were counted at another moment, and the least certain give way.
    """
    excess_bytes = sum(owner.bytes for owner in owners) - allocated_bytes
    if excess_bytes <= 0:
        return [*owners, MemoryOwner(OwnerKind.ACTIVATIONS, -excess_bytes, counted=False)]
    trimmed = []
    for owner in sorted(owners, key=lambda owner: (owner.counted, owner.kind != OwnerKind.ACTIVATIONS)):
        cut_bytes = min(excess_bytes, owner.bytes)
        excess_bytes -= cut_bytes
        left_bytes = owner.bytes - cut_bytes
        trimmed.append(replace(owner, bytes=left_bytes, graph_bytes=min(owner.graph_bytes, left_bytes)))
    return trimmed


def arrange(owners: list[MemoryOwner]) -> tuple[MemoryOwner, ...]:
    """Put the owners in the order shown, without the empty ones and with a bounded number of names."""
    by_size = sorted((owner for owner in owners if owner.bytes), key=lambda owner: owner.bytes, reverse=True)
    named = [owner for owner in by_size if owner.name]
    arranged = [owner for owner in by_size if not owner.name]
    for owner in named[:MAX_NAMED]:
        made_at = find_assignment(owner.name) if owner.leftover and owner.name else None
        arranged.append(replace(owner, made_at=made_at, held_by=owner.held_by[:MAX_NAMED]))
    for leftover in (False, True):
        if rest_bytes := sum(owner.bytes for owner in named[MAX_NAMED:] if owner.leftover == leftover):
            arranged.append(MemoryOwner(OwnerKind.VARIABLE, rest_bytes, leftover=leftover))
    return tuple(sorted(arranged, key=lambda owner: (_ORDER.index(owner.kind), owner.leftover, -owner.bytes)))
