"""The Data pipeline section: what loading spent its time on, each DataLoader, and the storage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from nbgpudiag.present.table import Bar, Code, NamedValues, Row, Table
from nbgpudiag.present.tokens import describe_rates
from nbgpudiag.record.model import Loader, Record, Storage
from nbgpudiag.record.results import Report
from nbgpudiag.record.sequences import Sequences
from nbgpudiag.record.units import counted, duration, number, percent, size
from nbgpudiag.record.vocabulary import describe_activity

# These limits trade detail against the section's height and the saved report's size.
MAX_ACTIVITIES = 8
MAX_LOADERS = 4

_SETTINGS = ("batch_size", "num_workers", "pin_memory", "persistent_workers", "prefetch_factor")


def build_tables(report: Report, sources: Mapping[str, str]) -> list[Table]:
    """The activities of loading, then the loaders that were waited for longest, then the storage."""
    record = report.record
    tables = []
    if rows := _rank_activities(record, in_workers=False):
        tables.append(Table("Loading, in the main process", rows=rows))
    if rows := _rank_activities(record, in_workers=True):
        tables.append(Table("Loading, in the workers", rows=rows))
    if not record.from_trace:  # a trace does not show a loader's settings
        loaders = sorted(record.loaders, key=lambda loader: loader.wait_s, reverse=True)
        for loader in loaders[:MAX_LOADERS]:
            tables.append(_loader_table(loader))
    if record.sequences:
        tables.append(_sequences_table(record, record.sequences))
    if record.storage:
        tables.append(_storage_table(record.storage))
    return tables


def _rank_activities(record: Record, *, in_workers: bool) -> list[Row]:
    seconds: dict[str, float] = defaultdict(float)
    for sample in record.samples:
        if sample.loading and sample.worker == in_workers:
            seconds[sample.activity] += sample.seconds
    whole_s = sum(seconds.values())
    ranked = sorted(seconds, key=lambda activity: seconds[activity], reverse=True)

    rows: list[Row] = []
    for activity in ranked[:MAX_ACTIVITIES]:
        bar = Bar.from_seconds({"data": seconds[activity]}, whole_s)
        rows.append((describe_activity(activity), bar))
    return rows


def _loader_table(loader: Loader) -> Table:
    facts: NamedValues = {"Settings": _describe_settings(loader)}
    if loader.used_at:
        facts["Read at"] = str(loader.used_at)
    facts["Batches"] = _describe_batches(loader)
    facts["The loop waited"] = duration(loader.wait_s)
    if loader.num_workers:
        facts["Starting workers"] = duration(loader.startup_s + loader.restart_s)
    facts["Making one batch"] = _describe_batch_time(loader)
    busy = loader.worker_busy
    if busy is not None:
        facts["Workers busy"] = Bar(percent(busy), {"data": busy})

    note = ""
    if not loader.workers_seen:
        note = "Its workers started before this run, so their work could not be seen."
    role = "Training loader" if loader.training else "Loader"
    return Table.from_facts(f"{role} of {loader.dataset}", facts, note)


def _describe_settings(loader: Loader) -> Code:
    settings = []
    for name in _SETTINGS:
        value = getattr(loader, name)
        if value is not None:
            settings.append(f"{name}={value}")
    return Code(", ".join(settings))


def _describe_batches(loader: Loader) -> str:
    count = number(loader.batches)
    if loader.batch_bytes:
        return f"{count} of {size(loader.batch_bytes)} each"
    return count


def _describe_batch_time(loader: Loader) -> str | None:
    thread_time = loader.effort
    if not thread_time or not thread_time.batches:
        return None
    wall_s = thread_time.seconds / thread_time.batches
    cpu_s = thread_time.cpu_s / thread_time.batches
    return f"{duration(wall_s)}, {duration(cpu_s)} of it computing"


def _sequences_table(record: Record, sequences: Sequences) -> Table:
    facts: NamedValues = {"Speed": describe_rates(record), "Positions a step": number(sequences.positions)}
    if padding := sequences.padding:
        facts["Padding"] = percent(1 - padding.tokens / sequences.positions)
        facts["Length"] = f"{number(padding.mean_length)} on average, padded to {number(padding.width)}"
    return Table.from_facts("Sequences", facts, f"From the first {counted(sequences.batches, 'step')}.")


def _storage_table(storage: Storage) -> Table:
    facts: NamedValues = {"Folder": Code(storage.folder)}
    if storage.mount:
        facts["Mount"] = Code(storage.mount)
    if storage.kind:
        facts["File system"] = f"{storage.kind}, over the network" if storage.remote else storage.kind
    if storage.files_per_batch:
        facts["Files a batch"] = number(storage.files_per_batch)
    return Table.from_facts("Storage", facts)
