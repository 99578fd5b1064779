"""`slow-loading`: preparing batches takes too long, for a reason other than storage or the loader's overhead."""

from __future__ import annotations

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.loading_cause import is_overhead_bound, storage_share
from nbgpudiag.diagnose.loading_work import name_parts, remedy, share_by_part, speed_up
from nbgpudiag.diagnose.supply import Supply, supply, wait_per_step_s
from nbgpudiag.diagnose.wording import waits_for
from nbgpudiag.diagnose.worker_advice import advise_on_workers, in_order_of_gain
from nbgpudiag.record.model import Loader, Record
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted, duration, percent, size
from nbgpudiag.record.vocabulary import FindingKind

MOSTLY_SHARE = 0.5  # from which the title may say "mostly"
# Reading this many times a batch's size is worth saying. Text and wider types account for less.
OVERREAD_FACTOR = 4
MIN_OVERREAD_BYTES = 2**20  # less takes no time, whatever the batch's size


def slow_loading(context: Context) -> Finding | None:
    """Report a wait for batches, with the stages of the pipeline that take the time."""
    source = supply(context)
    share = source.share - storage_share(context, source)
    if share <= 0 or is_overhead_bound(context, source):
        return None
    workers = advise_on_workers(context, source)
    cheaper = remedy(source)
    return Finding(
        FindingKind.SLOW_LOADING,
        title=waits_for(context, share, _name_cause(source)),
        evidence=_describe_loading(context, source),
        advice=in_order_of_gain(cheaper.clause, speed_up(source.saving(cheaper.part)), workers),
        share=share,
        location=source.line,
        command=workers.command,
    )


def _name_cause(source: Supply) -> str:
    cause = "data to be prepared"
    shares = share_by_part(source.samples)
    largest = next(iter(shares), None)
    if largest and shares[largest] >= MOSTLY_SHARE and not largest.is_line:  # a line is shown with the finding anyway
        cause += f": mostly {largest.words}"
    return cause


def _describe_loading(context: Context, source: Supply) -> str:
    if source.batch_s:
        evidence = f"Making a batch takes {duration(source.batch_s)}"
    else:
        evidence = f"The loop waits {duration(wait_per_step_s(context, source))} a step"
    evidence += f", with {_name_workers(context.record, source.loader)}"
    if parts := name_parts(source.samples):
        evidence += f": {parts}"
    evidence += "."
    if source.mostly_waits:
        evidence += f" For {percent(source.waiting)} of that it waits and does not compute."
    return evidence + _describe_overreading(source.loader)


def _describe_overreading(loader: Loader | None) -> str:
    if loader is None or not loader.batch_read_bytes or not loader.batch_bytes:
        return ""
    if loader.batch_read_bytes < max(MIN_OVERREAD_BYTES, OVERREAD_FACTOR * loader.batch_bytes):
        return ""
    return f" It reads {size(loader.batch_read_bytes)} for a batch of {size(loader.batch_bytes)}."


def _name_workers(record: Record, loader: Loader | None) -> str:
    if loader is None or not loader.num_workers:
        return "no workers"
    if record.from_trace and loader.num_workers == 1:  # a trace's record says 1 for any number of workers
        return "workers"
    return counted(loader.num_workers, "worker")
