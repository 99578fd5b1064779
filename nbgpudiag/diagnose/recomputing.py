"""What activation checkpointing costs a step, and whether the activations would fit without it."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.record.model import COMPUTE_PHASES, Record

# Kept activations leave gaps in the allocator's cache, and a later batch may be longer than any that was seen.
GPU_MARGIN = 1.3
# On the host the job's peak is not known, and running out ends the kernel.
HOST_MARGIN = 3.0
RESERVE_SHARE = 0.05  # of the card, for workspaces and for kernels that are loaded later


def step_s(context: Context) -> float:
    """Return a training step's seconds of recomputation. It repeats the forward pass, within the backward pass."""
    recomputation = context.record.recomputation
    training = context.training
    if recomputation is None or not training.steps:
        return 0.0
    return min(recomputation.step_s, training.phases["backward"] / 2 / training.steps)


def share_of_computing(context: Context) -> float:
    """Return recomputation's share of the forward, backward and optimizer phases of training."""
    computing_s = context.training.seconds_in(*COMPUTE_PHASES)
    return step_s(context) * context.training.steps / computing_s if computing_s else 0.0


def free_bytes(record: Record) -> int | None:
    """Return the memory that the model's device had to spare at the run's peak, or None if that is unknown."""
    if not record.on_gpu:
        return record.machine.memory_free_bytes
    memory = record.memory
    if memory:
        if memory.moment != "peak" or memory.room_bytes is None or memory.peak_bytes is None:
            return None
        return max(0, memory.room_bytes - memory.peak_bytes)
    # While the cell runs there are only the driver's readings, in which PyTorch's cache counts as used.
    card = Context(record).card
    if card is None or card.memory_bytes is None:
        return None
    used = [reading.memory_bytes for reading in record.readings if reading.card == card.index and reading.memory_bytes]
    return max(0, round(card.memory_bytes - max(used))) if used else None


def surely_fits(context: Context) -> bool:
    """Return whether the activations would fit with a margin."""
    record = context.record
    spare_bytes = free_bytes(record)
    if record.recomputation is None or spare_bytes is None:
        return False
    if not record.on_gpu:
        return HOST_MARGIN * record.recomputation.saved_bytes <= spare_bytes
    card_bytes = context.card.memory_bytes if context.card else None
    if record.memory:
        card_bytes = record.memory.room_bytes
    return GPU_MARGIN * record.recomputation.saved_bytes + RESERVE_SHARE * (card_bytes or 0) <= spare_bytes
