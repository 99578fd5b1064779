"""When GPU or host memory will be full, for each rise that nothing is known to end before then."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.memory_trend import Rise, find_rises
from nbgpudiag.record.host_memory import HostReading, MemoryRoom
from nbgpudiag.record.model import Loader, Observation, Record, Span

# Caches and allocators' arenas settle below these.
MIN_GPU_GROWTH_BYTES = 32 * 2**20
MIN_HOST_GROWTH_BYTES = 128 * 2**20
KNOWN_LINE_FACTOR = 0.25  # less growth is enough once a line is known to add to a variable, which no cache explains
# The horizon of a job with no time limit. It covers a run that is left overnight; more would warn runs that end first.
DEFAULT_HORIZON_S = 24 * 3600
# The host's allocator can take a few dozen steps to settle, gaining several times a step's buffers meanwhile.
HOST_WARM_UP_STEPS = 48
MAX_HOST_WARM_UP_BYTES = 2**30
# With less free than this share, a new set of workers or a checkpoint can end the job. In a large one, these take no
# more than a few GB.
NEARLY_FULL_SHARE = 0.1
MAX_NEARLY_FULL_BYTES = 4 * 2**30
CACHE_FILLS_SHARE = 0.95  # of the card. PyTorch's cache then takes what there is, and says nothing of a step's need
MAIN_PART = 0.5  # of a rise, for one explanation to stand for it


class Holder(Enum):
    """Where the memory rises."""

    GPU = auto()
    PROCESS = auto()
    BATCHES = auto()  # in shared memory, as the workers sent them
    WORKERS = auto()
    WORKERS_COPIES = auto()  # of the pages that they inherited


class MemoryForecast(NamedTuple):
    """A rise, with the room that is left for it."""

    holder: Holder
    rise: Rise
    free_bytes: int | None
    variable: Observation | None = None

    @property
    def left_s(self) -> float:
        """The time until memory is full. Infinite if the room is unknown."""
        return math.inf if self.free_bytes is None else self.rise.seconds_for(self.free_bytes)


def soonest_forecast(context: Context) -> MemoryForecast | None:
    """The rise that fills its memory first, if that is within the job's time or at an unknown time."""
    record = context.record
    horizon_s = job_left_s(record) or DEFAULT_HORIZON_S
    forecasts = [*_on_gpu(context), *_in_process(record), *_in_batches(record), *_in_workers(record)]
    in_time = [forecast for forecast in forecasts if forecast.free_bytes is None or forecast.left_s <= horizon_s]
    return min(in_time, key=lambda forecast: forecast.left_s, default=None)


def job_left_s(record: Record) -> float | None:
    """The time from the record's end to Slurm's limit. None also if that has passed, as when the job was extended."""
    if record.machine.job_ends_at is None or record.started_at is None:
        return None
    left_s = record.machine.job_ends_at - record.started_at - record.wall_s
    return left_s if left_s > 0 else None


def is_nearly_full(room: MemoryRoom) -> bool:
    return room.free_bytes < min(NEARLY_FULL_SHARE * room.limit_bytes, MAX_NEARLY_FULL_BYTES)


def _on_gpu(context: Context) -> Iterator[MemoryForecast]:
    record = context.record
    variable = _growing_variable(record)
    total_bytes = context.card.memory_bytes if context.card else None
    for rise in find_rises(record, lambda span: span.gpu_bytes, _least_bytes(MIN_GPU_GROWTH_BYTES, variable)):
        free_bytes = None
        if total_bytes:
            free_bytes = max(0, total_bytes - _gpu_need_bytes(context, rise, total_bytes))
        forecast = MemoryForecast(Holder.GPU, rise, free_bytes, variable)
        if not _variable_stops_first(record, forecast):
            yield forecast


def _gpu_need_bytes(context: Context, rise: Rise, total_bytes: int) -> int:
    """What the card holds at the height of a step, with other processes."""
    record = context.record
    needs = [record.model.gpu_peak_bytes or 0]
    if context.card and context.card.other_processes:
        levels = [reading.memory_bytes for reading in record.readings if reading.card == context.card.index]
        needs += [int(level) for level in levels[-1:] if level]
    return max([rise.last_bytes, *(need for need in needs if need < CACHE_FILLS_SHARE * total_bytes)])


def _in_process(record: Record) -> Iterator[MemoryForecast]:
    variable = _growing_variable(record)
    for rise in _host_rises(record, lambda span: span.host_bytes, variable):
        forecast = MemoryForecast(Holder.PROCESS, rise, _host_free_bytes(record), variable)
        may_be_a_cache = variable is None and _first_epoch_ends_first(record, forecast)
        if not (may_be_a_cache or _variable_stops_first(record, forecast) or _fills_an_array(record, forecast)):
            yield forecast


def _in_batches(record: Record) -> Iterator[MemoryForecast]:
    variable = _growing_variable(record)
    for rise in _host_rises(record, _level_of(record, lambda reading: reading.shared_bytes), variable):
        forecast = MemoryForecast(Holder.BATCHES, rise, _host_free_bytes(record), variable)
        may_be_a_cache = variable is None and _first_epoch_ends_first(record, forecast)
        if not (may_be_a_cache or _variable_stops_first(record, forecast)):
            yield forecast


def _in_workers(record: Record) -> Iterator[MemoryForecast]:
    """Yield the rises in the DataLoader workers' own memory.

    Workers give their memory back when they end, and cannot copy more than they have inherited.
    """
    loader = _training_loader(record)
    memory = record.host_memory
    if not (loader and loader.num_workers and memory and memory.readings):
        return
    for rise in _host_rises(record, _level_of(record, lambda reading: reading.worker_bytes), variable=None):
        first, last = _readings_around(record, rise)
        returned_bytes = max(0, rise.last_bytes - memory.readings[-1].worker_bytes)  # by workers that have ended since
        free_bytes = max(0, memory.room.free_bytes - returned_bytes)
        is_copying = first.inherited_bytes - last.inherited_bytes >= MAIN_PART * rise.bytes
        forecast = MemoryForecast(Holder.WORKERS_COPIES if is_copying else Holder.WORKERS, rise, free_bytes)
        copies_fit = is_copying and last.inherited_bytes < free_bytes
        workers_end_first = not loader.persistent_workers and _epoch_ends_first(loader, forecast)
        if not (copies_fit or workers_end_first or _first_epoch_ends_first(record, forecast)):
            yield forecast


def _host_rises(record: Record, level: Callable[[Span], int | None], variable: Observation | None) -> Iterator[Rise]:
    """Yield the rises in host memory that outlast the allocator's warm-up, or are too large for one.

    The host's figures include what its allocator holds in reserve. The GPU's count only tensors.
    """
    for rise in find_rises(record, level, _least_bytes(MIN_HOST_GROWTH_BYTES, variable)):
        if rise.steps >= HOST_WARM_UP_STEPS or rise.bytes >= MAX_HOST_WARM_UP_BYTES:
            yield rise


def _least_bytes(usual_bytes: int, variable: Observation | None) -> float:
    return KNOWN_LINE_FACTOR * usual_bytes if variable and variable.location else usual_bytes


def _level_of(record: Record, figure: Callable[[HostReading], int]) -> Callable[[Span], int | None]:
    """Give each span in which a reading was taken the figure at its end, from the readings on either side."""
    readings = record.host_memory.readings if record.host_memory else ()
    times_s = [reading.time_s for reading in readings]

    def level(span: Span) -> int | None:
        end_s = span.start_s + span.seconds
        count = bisect_right(times_s, end_s)
        if not 0 < count < len(readings):
            return None
        before, after = readings[count - 1 : count + 1]
        if before.time_s <= span.start_s or not (figure(before) and figure(after)):
            return None
        share = (end_s - before.time_s) / (after.time_s - before.time_s)
        return round(figure(before) + share * (figure(after) - figure(before)))

    return level


def _readings_around(record: Record, rise: Rise) -> list[HostReading]:
    """The last readings up to the start and up to the end of a rise, or none if there are none."""
    readings = record.host_memory.readings if record.host_memory else ()
    if not readings:
        return []
    times_s = [reading.time_s for reading in readings]
    counts = (bisect_right(times_s, end_s) for end_s in (rise.start_s, rise.start_s + rise.seconds))
    return [readings[max(0, count - 1)] for count in counts]


def _host_free_bytes(record: Record) -> int | None:
    return record.host_memory.room.free_bytes if record.host_memory else record.machine.memory_free_bytes


def _fills_an_array(record: Record, forecast: MemoryForecast) -> bool:
    """Whether the rise is the first use of memory that was allocated before and fits, as in a replay buffer."""
    ends = _readings_around(record, forecast.rise)
    if not ends or forecast.free_bytes is None:
        return False
    first, last = ends
    was_allocated = last.allocated_bytes - first.allocated_bytes < MAIN_PART * (last.own_bytes - first.own_bytes)
    return was_allocated and last.allocated_bytes - last.own_bytes < forecast.free_bytes


def _variable_stops_first(record: Record, forecast: MemoryForecast) -> bool:
    variable = forecast.variable
    if variable is None or variable.stops_at_s is None:
        return False
    return variable.stops_at_s < record.wall_s + forecast.left_s


def _first_epoch_ends_first(record: Record, forecast: MemoryForecast) -> bool:
    """Return whether the run is in its first epoch, and that will end before memory is full.

    A data set that caches its samples grows like a leak, until the second epoch tells them apart.
    """
    loader = _training_loader(record)
    return loader is not None and loader.passes <= 1 and _epoch_ends_first(loader, forecast)


def _epoch_ends_first(loader: Loader, forecast: MemoryForecast) -> bool:
    if not loader.length or forecast.free_bytes is None:
        return False
    batches_left = -loader.batches % loader.length  # in the epoch under way; none at its end
    return batches_left * forecast.rise.step_bytes < forecast.free_bytes


def _training_loader(record: Record) -> Loader | None:
    training = [loader for loader in record.loaders if loader.training]
    return max(training, key=lambda loader: loader.batches, default=None)


def _growing_variable(record: Record) -> Observation | None:
    """The first variable that was seen to grow, preferring one whose line is known, and then one with no bound."""
    growing = [clue for clue in record.clues if clue.kind == "grows"]
    return min(growing, key=lambda clue: (clue.location is None, clue.stops_at_s is not None), default=None)
