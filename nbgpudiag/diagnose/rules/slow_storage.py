"""`slow-storage`: loading waits for files on a disk or a network drive."""

from __future__ import annotations

import shlex
from pathlib import PurePath

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.loading_cause import is_storage_bound
from nbgpudiag.diagnose.supply import Supply, supply
from nbgpudiag.diagnose.wording import waits_for
from nbgpudiag.diagnose.worker_advice import advise_on_workers
from nbgpudiag.record.model import Storage
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import duration, percent
from nbgpudiag.record.vocabulary import FindingKind


def slow_storage(context: Context) -> Finding | None:
    """Report a wait for batches that is mostly a wait for files, and how to get the files nearer."""
    record = context.record
    storage = record.storage
    source = supply(context)
    if not source.share or storage is None or not is_storage_bound(context, source):
        return None

    workers = advise_on_workers(record, source)
    machine = record.machine
    if storage.remote and machine.local_folder:
        name = f"{PurePath(storage.folder).name}-local"
        copy = PurePath(machine.local_folder, name)
        scratch = _quote_scratch(machine.local_folder, machine.local_variable)
        advice = f"Copy the data to node-local disk and read it from {copy}, or {workers.clause}."
        command: str | None = f"cp -r {shlex.quote(storage.folder)} {scratch}/{shlex.quote(name)}"
    else:
        advice = f"Pack the data into a few large files or hold it in memory, or {workers.clause}."
        command = workers.command
    cause = "files on a network drive" if storage.remote else "files on disk"
    return Finding(
        FindingKind.SLOW_STORAGE,
        title=waits_for(context, source.share, cause),
        evidence=_describe_wait(context, source, storage),
        advice=advice,
        share=source.share,
        location=source.line,
        command=command,
    )


def _describe_wait(context: Context, source: Supply, storage: Storage) -> str:
    place = f"The files are in {storage.folder}"
    if storage.mount:
        place = f"{storage.mount} is {storage.kind}"
    return (
        f"{place}: {_describe_latency(context, source, storage)}. "
        f"Loading spends {percent(source.waiting)} of its time waiting for {storage.folder}, not computing."
    )


def _describe_latency(context: Context, source: Supply, storage: Storage) -> str:
    """Return the wait for each file, or for each sample or batch where the files could not be counted."""
    batch_wait_s = (source.waiting or 0.0) * (source.batch_s or 0.0)
    if storage.files_per_batch:
        return f"{duration(batch_wait_s / storage.files_per_batch)} a file"
    batch_size = context.batch_size
    if source.loader and source.loader.batch_size:
        batch_size = source.loader.batch_size
    if batch_size:
        return f"{duration(batch_wait_s / batch_size)} a sample"
    return f"{duration(batch_wait_s)} a batch"


def _quote_scratch(folder: str, variable: str | None) -> str:
    """Return the node-local folder as a shell word. Its variable also works in the next job, whose folder differs."""
    if variable:
        return f'"${variable}"'
    return shlex.quote(folder)
