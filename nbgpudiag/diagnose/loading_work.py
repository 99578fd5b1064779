"""The parts of making a batch, in words, and the remedy that fits each kind of part."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from nbgpudiag.diagnose.samples import total_s
from nbgpudiag.diagnose.supply import Supply
from nbgpudiag.record.model import LineSample
from nbgpudiag.record.units import percent
from nbgpudiag.record.vocabulary import Activity, describe_activity, package_activity

# The evidence names only the largest parts of loading, to stay one sentence. The report's details have the rest.
MAX_NAMED_PARTS = 3
MIN_NAMED_SHARE = 0.05
MIN_REMEDY_SHARE = 1 / 3  # of making a batch; removing a smaller part would not make loading 1.5 times as fast

_CONVERT_ONCE = "convert the data to tensors of the right type once, before training, and only index them for a sample"
# Work that can go entirely without changing a sample, unlike random transforms.
_REMEDIES: dict[str, str] = {
    Activity.DECOMPRESS: (
        "store the data uncompressed, such as in .npy files opened with mmap_mode='r', "
        "so that a sample reads only its own part and nothing is decompressed"
    ),
    Activity.READ_IN_THREADS: "store the data uncompressed, or in chunks no larger than what one sample needs",
    Activity.PARSE: "parse the text once, before training, and keep the result as arrays or tensors",
    Activity.CONVERT: _CONVERT_ONCE,
    package_activity("pandas"): _CONVERT_ONCE,
    Activity.TOKENIZE: "tokenize the text once, before training, and keep the token ids",
    Activity.READ: "hold the data in memory, or read only the part of a file that a sample needs",
    Activity.NETWORK: "download the data to local disk once, before training",
    Activity.SLEEP: "remove the sleep from loading",
}
_WAITING_ACTIVITIES = (Activity.READ, Activity.NETWORK, Activity.SLEEP)
_PREPARE_ONCE = "do the costly part once, ahead of training, and keep the result"


class LoadingPart(NamedTuple):
    """A stage of the data pipeline, or one line of the user's own code in it."""

    words: str
    is_line: bool


class Remedy(NamedTuple):
    """How to make a batch cheaper."""

    clause: str  # starts in lower case and has no full stop
    part: float = 0.0  # the share of making a batch that is known to go


def share_by_part(samples: list[LineSample]) -> dict[LoadingPart, float]:
    """Return each part's share of the sampled time, largest first."""
    sampled_s = total_s(samples)
    shares: dict[LoadingPart, float] = defaultdict(float)
    for sample in samples:
        shares[_part_of(sample)] += sample.seconds / sampled_s
    largest_first = sorted(shares, key=lambda part: -shares[part])
    return {part: shares[part] for part in largest_first}


def name_parts(samples: list[LineSample]) -> str:
    """Return the largest parts, such as "60 % in decoding, 30 % in line 4". Empty with no samples."""
    shares = share_by_part(samples)
    named = [f"{percent(share)} in {part.words}" for part, share in shares.items() if share >= MIN_NAMED_SHARE]
    return ", ".join(named[:MAX_NAMED_PARTS])


def remedy(source: Supply) -> Remedy:
    """Return the remedy that removes most of making a batch, or a general one if none removes much."""
    parts: dict[str, float] = defaultdict(float)
    for activity, clause in _REMEDIES.items():
        share = source.share_of(activity)
        if activity not in _WAITING_ACTIVITIES:  # a call that converts a mapped file may in truth wait for it
            share = min(share, 1 - (source.waiting or 0.0))
        parts[clause] += share
    best = max(parts, key=lambda clause: parts[clause])
    if parts[best] < MIN_REMEDY_SHARE:
        return Remedy(_PREPARE_ONCE)
    return Remedy(best, parts[best])


def speed_up(saving: float) -> float:
    """Return the gain from saving this share of the loop's time."""
    return 1 / (1 - saving) if saving < 1 else float("inf")


def _part_of(sample: LineSample) -> LoadingPart:
    if sample.activity != Activity.OWN_WORK:
        return LoadingPart(describe_activity(sample.activity), is_line=False)
    if sample.location:
        return LoadingPart(f"line {sample.location.line}", is_line=True)
    return LoadingPart("the data set's own code", is_line=False)
