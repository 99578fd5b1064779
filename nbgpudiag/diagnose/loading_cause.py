"""Why batches are late: how much of the wait is for files, and whether it is the DataLoader's own overhead.

Whatever these two leave is `slow-loading`.
"""

from __future__ import annotations

from dataclasses import replace

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.crowding import spinning_share
from nbgpudiag.diagnose.supply import Supply
from nbgpudiag.diagnose.thresholds import MOSTLY_WAITING_SHARE
from nbgpudiag.record.model import Loader
from nbgpudiag.record.vocabulary import Activity, package_activity

# The share of making a batch from which files on a network drive answer for the whole wait. A copy removes all of
# their part and changes no result, which gains as much as halving all the rest.
LEADING_FILE_SHARE = 1 / 3
# Of the loop's time. A drive that costs less than a gain of 1.25 times is not worth copying the data for.
MIN_SAVING_TO_COPY = 0.2
# The share of making a batch that must be the loader's overhead. Removing that much makes loading over three times
# as fast; with less, workers are the better advice.
MOSTLY_OVERHEAD_SHARE = 0.7
# A row that takes less is taken to be in memory already. The slowest plain row access, pandas' `iloc` with a few
# columns, takes about half of this.
IN_MEMORY_ROW_S = 0.0005
# The user's own code does no more than pick a row if it takes less. Indexing a tensor takes 2 to 5 µs, so this is the
# fixed cost of a few calls, with no room for arithmetic on the values.
PICKING_ROW_S = 25e-6

_OVERHEAD_ACTIVITIES = (
    Activity.INDEX,
    Activity.COLLATE,
    Activity.SAMPLER,
    Activity.WAIT_FOR_WORKERS,
    package_activity("pandas"),
)
# These are overhead only as far as they are the fixed cost of calls. PyTorch's own is the loader's bookkeeping.
_PICKING_ACTIVITIES = (Activity.OWN_WORK, Activity.CONVERT, package_activity("torch"))


def file_wait(source: Supply) -> float:
    """Return the share of making a batch that is waiting, other than asleep or for the network."""
    return max(0.0, (source.waiting or 0.0) - source.share_of(Activity.SLEEP, Activity.NETWORK))


def saving_from_local_files(context: Context, source: Supply) -> float:
    """Return the share of the loop's time that would go if the files took no time."""
    part = file_wait(source)
    workers = source.loader.num_workers if source.loader else 0
    cores = context.record.machine.cores
    if cores and workers > cores:  # they overlap their waits already, and would then queue for the cores
        part = max(0.0, 1 - (1 - part) * workers / cores)
    return source.saving(part)


def storage_share(context: Context, source: Supply) -> float:
    """Return the share of the loop's time for which `slow-storage` answers: all of the wait, a part, or none."""
    storage = context.record.storage
    if storage is None or not source.batch_s:
        return 0.0
    if file_wait(source) >= MOSTLY_WAITING_SHARE:
        return source.share
    source = _without_spinning(context, source)
    saving = saving_from_local_files(context, source)
    if not storage.remote or saving < MIN_SAVING_TO_COPY:
        return 0.0
    return source.share if file_wait(source) >= LEADING_FILE_SHARE else saving


def is_overhead_bound(context: Context, source: Supply) -> bool:
    """Return whether the data is in memory, and making a batch is mostly the DataLoader's own work on each row."""
    loader = source.loader
    if loader is None or loader.iterable or storage_share(context, source):
        return False
    if source.mostly_waits and not loader.in_memory:
        return False
    row_s = None if source.batch_s is None else source.batch_s / (loader.batch_size or 1)
    is_in_memory = loader.in_memory or (row_s is not None and row_s < IN_MEMORY_ROW_S)
    return is_in_memory and _overhead_share(source, loader, row_s) >= MOSTLY_OVERHEAD_SHARE


def _without_spinning(context: Context, source: Supply) -> Supply:
    """Return the source as it would be if PyTorch's threads all had a core. A worker has only one thread."""
    has_workers = source.loader is not None and source.loader.num_workers > 0
    if has_workers or not source.waiting:
        return source
    spinning = spinning_share(context, computing=1 - source.waiting)
    return replace(source, waiting=source.waiting / (1 - spinning))


def _overhead_share(source: Supply, loader: Loader, row_s: float | None) -> float:
    if not source.samples:  # then only plain tensors are known to be all overhead
        return 1.0 if loader.in_memory else 0.0
    share = source.share_of(*_OVERHEAD_ACTIVITIES)
    if loader.batch_size:  # a loader with no batch size is given whole batches already
        share += source.share_of(Activity.PIN)
    picking = source.share_of(*_PICKING_ACTIVITIES)
    if loader.in_memory or (row_s is not None and picking * row_s < PICKING_ROW_S):
        share += picking
    return share
