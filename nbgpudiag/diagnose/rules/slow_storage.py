"""`slow-storage`: loading waits for files on a disk or a network drive."""

from __future__ import annotations

import shlex
from pathlib import PurePath

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.loading_cause import file_wait, saving_from_local_files, storage_share
from nbgpudiag.diagnose.loading_work import name_parts, speed_up
from nbgpudiag.diagnose.samples import top_line
from nbgpudiag.diagnose.supply import Supply, supply
from nbgpudiag.diagnose.thresholds import MOSTLY_WAITING_SHARE
from nbgpudiag.diagnose.wording import waits_for
from nbgpudiag.diagnose.worker_advice import advise_on_workers, in_order_of_gain
from nbgpudiag.record.model import Location, Storage
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import duration, percent
from nbgpudiag.record.vocabulary import Activity, FindingKind, transform_name

# The workers' gain assumes that the drive serves them all at once, and a copy also saves the CPU time of each remote
# call. So workers lead only if their estimate is larger by this factor, which is a judgement.
COPY_PREFERENCE = 1.4

# The activities in which no file is read, so that their lines are not the ones to show.
_NOT_READING = (Activity.TOKENIZE, Activity.TRANSFORMS, Activity.COLLATE, Activity.COLLATE_FUNCTION, Activity.SLEEP)


def slow_storage(context: Context) -> Finding | None:
    """Report a wait for batches of which much is a wait for files, and how to get the files nearer."""
    record = context.record
    storage = record.storage
    source = supply(context)
    share = storage_share(context, source)
    if not share or storage is None:
        return None

    workers = advise_on_workers(context, source)
    machine = record.machine
    if storage.remote and machine.local_folder:
        name = f"{PurePath(storage.folder).name}-local"
        copy = PurePath(machine.local_folder, name)
        scratch = _quote_scratch(machine.local_folder, machine.local_variable)
        fix = f"copy the data to node-local disk and read it from {copy}"
        command: str | None = f"cp -r {shlex.quote(storage.folder)} {scratch}/{shlex.quote(name)}"
    else:
        fix = "pack the data into a few large files or hold it in memory"
        command = workers.command
    cause = "files on a network drive" if storage.remote else "files on disk"
    evidence = _describe_wait(context, source, storage)
    if share == source.share and file_wait(source) < MOSTLY_WAITING_SHARE:
        cause += ", and for their preparation"
        if parts := name_parts(source.samples):
            evidence += f" By stage, it spends {parts}."
    fix_gain = speed_up(saving_from_local_files(context, source))
    return Finding(
        FindingKind.SLOW_STORAGE,
        title=waits_for(context, share, cause),
        evidence=evidence,
        advice=in_order_of_gain(fix, COPY_PREFERENCE * fix_gain, workers),
        share=share,
        location=_reading_line(source),
        command=command,
    )


def _reading_line(source: Supply) -> Location | None:
    """Return the line that waits for the files, which need not be the costliest line of loading."""
    if source.share_of(Activity.READ) >= file_wait(source) / 2:
        reading = [sample for sample in source.samples if sample.activity == Activity.READ]
    else:
        reading = [sample for sample in source.samples if _may_read(sample.activity)]
    return top_line(reading) or source.line


def _may_read(activity: str) -> bool:
    return activity not in _NOT_READING and transform_name(activity) is None


def _describe_wait(context: Context, source: Supply, storage: Storage) -> str:
    place = f"The files are in {storage.folder}"
    if storage.mount:
        place = f"{storage.mount} is {storage.kind}"
    return (
        f"{place}: {_describe_latency(context, source, storage)}. "
        f"Loading spends {percent(file_wait(source))} of its time waiting for {storage.folder}, not computing."
    )


def _describe_latency(context: Context, source: Supply, storage: Storage) -> str:
    """Return the wait for each file, or for each sample or batch where the files could not be counted."""
    batch_wait_s = file_wait(source) * (source.batch_s or 0.0)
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
