"""The one place where measuring reads the private attributes of DataLoaders and their iterators.

Changing them for a rerun is the job of `whatif.loader_overrides`.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import Subset, TensorDataset, dataloader, default_collate
from torch.utils.data._utils import fetch

from nbgpudiag import frameworks
from nbgpudiag.measure.data import datasets
from nbgpudiag.measure.data.lengths import LengthFinder
from nbgpudiag.record.model import Loader
from nbgpudiag.runtime import passive, user_code
from nbgpudiag.runtime.patches import Patches

BASE_ITERATOR = dataloader._BaseDataLoaderIter  # every library's iterators derive from it
FETCHERS = (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher)  # their `fetch` makes one batch
NEXT_INDEX_METHOD = "_next_index"  # of `BASE_ITERATOR`: it takes the next batch's rows from the sampler
SHUTDOWN_METHOD = "_shutdown_workers"  # of each library's `worker_iterator`


class LoaderLibrary(NamedTuple):
    """Where a library keeps a DataLoader that has an `__iter__` and a worker loop of its own."""

    module: str
    loader: str  # the loader's class in `module`
    worker_iterator: str  # the class in `module` of the iterator that has workers
    worker_module: str  # whose `_worker_loop` the workers are started with
    sampler_module: str


LIBRARIES = (
    LoaderLibrary(
        module="torch.utils.data.dataloader",
        loader="DataLoader",
        worker_iterator="_MultiProcessingDataLoaderIter",
        worker_module="torch.utils.data._utils.worker",
        sampler_module="torch.utils.data.sampler",
    ),
    LoaderLibrary(
        module="torchdata.stateful_dataloader.stateful_dataloader",
        loader="StatefulDataLoader",
        worker_iterator="_StatefulMultiProcessingDataLoaderIter",
        worker_module="torchdata.stateful_dataloader.stateful_dataloader",
        sampler_module="torchdata.stateful_dataloader.sampler",
    ),
)


def describe(iterator: Any, used_at: user_code.Line | None, lengths: LengthFinder) -> Loader:
    """Read the settings of the loader that made `iterator`. The result's totals are all zero."""
    dataset = datasets.core_dataset(iterator._dataset)
    if view := frameworks.view_loader(iterator._dataset):
        batch_size = view.batch_size
        length: int | None = view.length
    else:
        batch_size = _batch_size(iterator)
        length = None if datasets.is_iterable(dataset) else lengths.find(iterator._index_sampler)
    return Loader(
        dataset=type(dataset).__name__,
        batch_size=batch_size,
        num_workers=iterator._num_workers,
        pin_memory=bool(iterator._pin_memory),
        persistent_workers=iterator._persistent_workers,
        prefetch_factor=getattr(iterator, "_prefetch_factor", None),
        start_method=_start_method(iterator),
        iterable=datasets.is_iterable(dataset),
        in_memory=datasets.is_in_memory(dataset),
        length=length,
        used_at=user_code.location(used_at),
        reads_at=datasets.locate_reader(dataset),
    )


def _batch_size(iterator: Any) -> int | None:
    """None if the loader does no batching, or if its batch sampler stores no size."""
    batch_size = passive.attribute(iterator._index_sampler, "batch_size")
    if iterator._auto_collation and type(batch_size) is int:
        return batch_size
    return None


def _start_method(iterator: Any) -> str | None:
    workers = getattr(iterator, "_workers", None)
    if not workers:
        return None
    return getattr(workers[0], "_start_method", None)


def kept_iterator(loader: Any) -> Any:
    """The iterator that a stateful loader, or one with persistent workers, keeps between passes; or else None."""
    return passive.attribute(loader, "_iterator")


def dataset_of(iterator: Any) -> Any:
    """The data set as it was given to the loader."""
    return iterator._dataset


def is_iterable(iterator: Any) -> bool:
    """Whether the data set is a stream, whose samples have no index."""
    return datasets.is_iterable(iterator._dataset)


def stored_gpu_tensors(iterator: Any) -> tuple[Any, ...]:
    """The tensors of a plain TensorDataset on a GPU, if each batch is only some of their rows; or else nothing."""
    dataset = datasets.core_dataset(iterator._dataset)
    is_whole = type(iterator._dataset) in (TensorDataset, Subset)
    if type(dataset) is not TensorDataset or not is_whole or iterator._collate_fn is not default_collate:
        return ()
    return dataset.tensors if any(passive.attribute(tensor, "is_cuda") for tensor in dataset.tensors) else ()


def index_sampler_of(iterator: Any) -> Any:
    """The sampler that gives one item for each batch."""
    return iterator._index_sampler


def batches_yielded(iterator: Any) -> int:
    """How many batches the iterator has given in its current pass."""
    count: int = iterator._num_yielded
    return count


def batch_being_drawn(iterator: Any) -> int:
    """The position in its pass of the batch whose rows the sampler has just given. Workers are some batches ahead."""
    position: int = getattr(iterator, "_send_idx", iterator._num_yielded)
    return position


def batch_just_fetched(iterator: Any) -> int:
    """The position in its pass of the batch that the iterator has just given."""
    count: int = getattr(iterator, "_rcvd_idx", iterator._num_yielded)
    return count - 1


def worker_pids(iterator: Any) -> list[int]:
    """The process ids of the workers, for an iterator that has some."""
    return [process.pid for process in iterator._workers]


def has_running_workers(iterator: Any) -> bool:
    """Whether the iterator has started workers and not yet stopped them."""
    return not getattr(iterator, "_shutdown", True)


def pin_thread_id(iterator: Any) -> int | None:
    """The native id of the thread that pins the workers' batches, or None if there is no such thread."""
    thread = getattr(iterator, "_pin_memory_thread", None)
    return thread.native_id if thread else None


def worker_loop(worker_module: str) -> Callable[..., None]:
    """The function that a library's workers run."""
    loop: Callable[..., None] = importlib.import_module(worker_module)._worker_loop
    return loop


def replace_worker_loop(worker_module: str, replacement: Callable[..., None], patches: Patches) -> None:
    """Have the workers that start before `patches` is undone run `replacement`."""
    patches.set(sys.modules[worker_module], "_worker_loop", replacement)
