"""What a cache for the results of frozen layers would save, its size, and where it would fit."""

from __future__ import annotations

from typing import Literal, NamedTuple

from nbgpudiag.record.frozen import FrozenWork
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Record
from nbgpudiag.record.totals import stage_totals
from nbgpudiag.record.units import size

MIN_REPEATS = 16  # a random flip leaves so many samples unchanged once in 65,000 runs
USABLE_SHARE = 0.5  # of the free memory, since joining the batches' results into one tensor holds them twice


class CacheSize(NamedTuple):
    bytes: int
    place: Literal["gpu", "host", "nowhere"] | None  # None if the free memory is unknown

    def __str__(self) -> str:
        places = {
            "gpu": ", which fits on the GPU",
            "host": ", which fits in host memory",
            "nowhere": ", which does not fit in memory",
            None: "",
        }
        return size(self.bytes) + places[self.place]


def inputs_come_again(record: Record, work: FrozenWork) -> bool:
    """Return whether enough samples came again unchanged, in a run that went beyond one pass."""
    if work.table_samples:
        return stage_totals(record, "training").samples > work.table_samples
    loader = main_loader(record)
    samples = epoch_samples(record)
    return bool(loader and samples and loader.samples > samples and work.samples_repeated >= MIN_REPEATS)


def frozen_step_s(record: Record, work: FrozenWork) -> float:
    """Return the frozen layers' seconds in a training step. They were timed in early steps, which may be slower."""
    training = stage_totals(record, "training")
    return min(work.seconds, training.phases["forward"] / max(1, training.steps))


def epoch_samples(record: Record) -> int | None:
    """Return the samples in one pass over the training data, or None if the run did not show that."""
    loader = main_loader(record)
    if loader is None or not loader.batches:
        return None
    if loader.length:
        return round(loader.length * loader.samples / loader.batches)
    if loader.passes < 2:
        return None
    complete_passes = loader.passes if record.outcome == "finished" else loader.passes - 1
    return loader.samples // complete_passes


def cache_size(record: Record, work: FrozenWork) -> CacheSize | None:
    """Return the cache for a whole epoch, or None if its size is unknown."""
    needed_bytes = (work.table_samples or epoch_samples(record) or 0) * work.sample_bytes
    if not needed_bytes:
        return None
    if needed_bytes <= USABLE_SHARE * _free_on_gpu(record):
        return CacheSize(needed_bytes, "gpu")
    free_bytes = record.machine.memory_free_bytes
    if free_bytes is None:
        return CacheSize(needed_bytes, None)
    return CacheSize(needed_bytes, "host" if needed_bytes <= USABLE_SHARE * free_bytes else "nowhere")


def _free_on_gpu(record: Record) -> int:
    """Return the bytes that the run's peak left, or 0 where nothing shows that there are any."""
    memory = record.memory
    if not record.on_gpu or memory is None or memory.room_bytes is None or memory.peak_bytes is None:
        return 0
    return memory.room_bytes - memory.peak_bytes
