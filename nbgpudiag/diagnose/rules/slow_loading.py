"""`slow-loading`: preparing batches takes too long, for a reason other than storage or the loader's overhead."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.loading_cause import is_overhead_bound, is_storage_bound
from nbgpudiag.diagnose.samples import total_s
from nbgpudiag.diagnose.supply import Supply, supply, wait_per_step_s
from nbgpudiag.diagnose.wording import waits_for
from nbgpudiag.diagnose.worker_advice import advise_on_workers
from nbgpudiag.record.model import LineSample, Loader, Record
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import counted, duration, percent
from nbgpudiag.record.vocabulary import Activity, FindingKind, describe_activity

# The evidence names only the largest parts of loading, to stay one sentence. The report's details have the rest.
MAX_NAMED_PARTS = 3
MIN_NAMED_SHARE = 0.05
MOSTLY_SHARE = 0.5  # from which the title may say "mostly"


class _LoadingPart(NamedTuple):
    """A stage of the data pipeline, or one line of the user's own code in it."""

    words: str
    is_line: bool


def slow_loading(context: Context) -> Finding | None:
    """Report a wait for batches, with the stages of the pipeline that take the time."""
    source = supply(context)
    if not source.share or is_storage_bound(context, source) or is_overhead_bound(source):
        return None
    shares = _share_by_part(source.samples)
    clause, command = advise_on_workers(context.record, source)
    first_sentence = f"{clause[0].upper()}{clause[1:]}."
    return Finding(
        FindingKind.SLOW_LOADING,
        title=waits_for(context, source.share, _name_cause(shares)),
        evidence=_describe_loading(context, source, shares),
        advice=f"{first_sentence} Or do the costly part once, ahead of training, and keep the result.",
        share=source.share,
        location=source.line,
        command=command,
    )


def _share_by_part(samples: list[LineSample]) -> dict[_LoadingPart, float]:
    """Return each part's share of the sampled time, largest first."""
    sampled_s = total_s(samples)
    shares: dict[_LoadingPart, float] = defaultdict(float)
    for sample in samples:
        shares[_part_of(sample)] += sample.seconds / sampled_s
    largest_first = sorted(shares, key=lambda part: -shares[part])
    return {part: shares[part] for part in largest_first}


def _part_of(sample: LineSample) -> _LoadingPart:
    if sample.activity != Activity.OWN_WORK:
        return _LoadingPart(describe_activity(sample.activity), is_line=False)
    if sample.location:
        return _LoadingPart(f"line {sample.location.line}", is_line=True)
    return _LoadingPart("the data set's own code", is_line=False)


def _name_cause(shares: dict[_LoadingPart, float]) -> str:
    cause = "data to be prepared"
    largest = next(iter(shares), None)
    if largest and shares[largest] >= MOSTLY_SHARE and not largest.is_line:  # a line is shown with the finding anyway
        cause += f": mostly {largest.words}"
    return cause


def _describe_loading(context: Context, source: Supply, shares: dict[_LoadingPart, float]) -> str:
    if source.batch_s:
        evidence = f"Making a batch takes {duration(source.batch_s)}"
    else:
        evidence = f"The loop waits {duration(wait_per_step_s(context, source))} a step"
    evidence += f", with {_name_workers(context.record, source.loader)}"

    named = [f"{percent(share)} in {part.words}" for part, share in shares.items() if share >= MIN_NAMED_SHARE]
    if named:
        evidence += ": " + ", ".join(named[:MAX_NAMED_PARTS])
    evidence += "."
    if source.mostly_waits:
        evidence += f" For {percent(source.waiting)} of that it waits and does not compute."
    return evidence


def _name_workers(record: Record, loader: Loader | None) -> str:
    if loader is None or not loader.num_workers:
        return "no workers"
    if record.from_trace and loader.num_workers == 1:  # a trace's record says 1 for any number of workers
        return "workers"
    return counted(loader.num_workers, "worker")
