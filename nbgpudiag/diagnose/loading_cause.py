"""Why batches are late. The two tests here exclude each other, and any other wait is `slow-loading`."""

from __future__ import annotations

import re

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.samples import total_s
from nbgpudiag.diagnose.supply import Supply
from nbgpudiag.record.model import LineSample, Loader
from nbgpudiag.record.vocabulary import Activity, package_activity

# The share of loading in network calls, from which its wait is not blamed on storage. Loading that mostly waits does
# so for at least half of its time, so a third may well be most of the wait.
NETWORK_SHARE = 1 / 3
# The share of making a batch that must be the loader's overhead. Removing that much makes loading over three times
# as fast; with less, workers are the better advice.
MOSTLY_OVERHEAD_SHARE = 0.7
# A row that takes less is taken to be in memory already. The slowest plain row access, pandas' `iloc` with a few
# columns, takes about half of this.
IN_MEMORY_ROW_S = 0.0005

_OVERHEAD_ACTIVITIES = (
    Activity.INDEX,
    Activity.COLLATE,
    Activity.SAMPLER,
    Activity.WAIT_FOR_WORKERS,
    package_activity("pandas"),
)
# Calls that only change a row's type or shape, and special methods such as `__getitem__`.
_CONVERSION_CALL = re.compile(
    r"(tensor|Tensor|from_numpy|array|float|long|int|astype|to_numpy|unsqueeze|view|reshape|item|dict|len|__)\("
)
_COMPUTATION = re.compile(r"\w\(|@|\bfor\b")  # a call, a matrix product or a loop


def is_storage_bound(context: Context, source: Supply) -> bool:
    """Return whether making a batch is mostly waiting for known files."""
    if not context.record.storage or not source.batch_s:
        return False
    return source.mostly_waits and not _waits_for_other_than_files(source)


def is_overhead_bound(source: Supply) -> bool:
    """Return whether the data is in memory, and making a batch is mostly the DataLoader's own work on each row."""
    loader = source.loader
    if loader is None or loader.iterable or source.mostly_waits:
        return False
    return _overhead_share(source, loader) >= MOSTLY_OVERHEAD_SHARE and _is_in_memory(source, loader)


def _waits_for_other_than_files(source: Supply) -> bool:
    """Return whether loading sleeps, or waits for the network."""
    line = source.line
    if line and "sleep(" in line.source:
        return True
    network_s = total_s(sample for sample in source.samples if sample.activity == Activity.NETWORK)
    return network_s > NETWORK_SHARE * total_s(source.samples)


def _is_in_memory(source: Supply, loader: Loader) -> bool:
    if loader.in_memory:
        return True
    if source.batch_s is None:
        return False
    row_s = source.batch_s / (loader.batch_size or 1)
    return row_s < IN_MEMORY_ROW_S


def _overhead_share(source: Supply, loader: Loader) -> float:
    sampled_s = total_s(source.samples)
    if not sampled_s:  # with no stack samples, only plain tensors are known to be all overhead
        return 1.0 if loader.in_memory else 0.0
    overhead_s = total_s(sample for sample in source.samples if _is_overhead(sample, loader))
    return overhead_s / sampled_s


def _is_overhead(sample: LineSample, loader: Loader) -> bool:
    """Return whether a sample is the loader's own work, or a line that only picks a row and converts it."""
    if sample.activity == Activity.PIN:
        return bool(loader.batch_size)  # a loader with no batch size is given whole batches already
    if sample.activity == Activity.OWN_WORK:
        return sample.location is not None and _only_picks_a_row(sample.location.source)
    return sample.activity in _OVERHEAD_ACTIVITIES


def _only_picks_a_row(source_line: str) -> bool:
    code, _, _ = source_line.partition("#")
    picks = "[" in code or code.startswith(("def __getitem__", "return"))
    without_conversions = _CONVERSION_CALL.sub(" ", code)
    return picks and not _COMPUTATION.search(without_conversions)
