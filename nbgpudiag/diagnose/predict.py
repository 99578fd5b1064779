"""What the record says of a run's loop, and how many workers and how large a batch would fit its machine."""

from __future__ import annotations

import math

from nbgpudiag.diagnose import limits
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.rules.loading import supply
from nbgpudiag.record.loaders import main_loader as main_loader
from nbgpudiag.record.model import Record
from nbgpudiag.record.totals import steady, whole

MEMORY_SHARE = 0.8  # of the card, which a larger batch may fill; the rest is for fragmentation


def preamble_s(record: Record) -> float:
    """Return how long the cell ran before its steady loop."""
    stage = "training" if any(span.stage == "training" for span in record.spans) else "evaluation"
    return next((span.start_s for span in record.spans if span.stage == stage), 0.0)


def batch_size_of(record: Record) -> int:
    """Return the main loader's batch size, or else the samples counted in a step; 0 if neither is known."""
    loader = main_loader(record)
    if loader and loader.batch_size:
        return loader.batch_size
    loop = whole(record)
    return round(loop.samples / loop.steps) if loop.steps else 0


def most_workers(record: Record, local: bool = False) -> int:
    """Return how many workers the main loader can use, or 0 with no loader.

    That is what the cores and /dev/shm allow, and more as far as they wait for storage, unless the data is `local`.
    """
    loader = main_loader(record)
    if loader is None:
        return 0
    if local or not steady(record).seconds:
        return limits.useful_workers(record.machine, loader)
    case = Context(record)
    if loader.training:  # a validation loader's waiting says nothing about this one
        case.leave_out_evaluation()
    return limits.useful_workers(record.machine, loader, supply(case).waiting or 0.0)


def larger_batch(record: Record, most_times: int = 4) -> int | None:
    """Return the batch size doubled as often as memory, the data and `most_times` allow; None if not even once."""
    times = min(most_times, _room_on_card(record))
    loader = main_loader(record)
    if loader and loader.length:
        times = min(times, loader.length)
    size = batch_size_of(record)
    if not size or times < 2:
        return None
    return size << int(math.log2(times))


def _room_on_card(record: Record) -> float:
    """Return how many times the batch fits on the card, if all that PyTorch frees between steps grows with it."""
    card = Context(record).card
    peak_bytes = record.model.gpu_peak_bytes
    if not card or not card.memory_bytes or not peak_bytes:
        return math.inf
    # What stays between steps is the weights and the optimizer's state.
    fixed_bytes = min((span.gpu_bytes for span in record.spans if span.gpu_bytes), default=0)
    used_bytes = max((one.memory_bytes or 0 for one in record.readings if one.card == card.index), default=0)
    others_bytes = max(0, used_bytes - peak_bytes)
    return (MEMORY_SHARE * card.memory_bytes - others_bytes - fixed_bytes) / max(1, peak_bytes - fixed_bytes)
