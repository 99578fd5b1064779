"""`padding`: much of each batch is padding, on which the model computes as on real tokens."""

from __future__ import annotations

import re

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.padding_waste import Waste, find_waste
from nbgpudiag.diagnose.samples import total_s
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import Location, Record
from nbgpudiag.record.results import Finding
from nbgpudiag.record.units import number, percent
from nbgpudiag.record.vocabulary import FindingKind

WAITING_SHARE = 0.1  # a GPU that is idle for less is not being held up, whatever the host does meanwhile
_PASSES = ("forward", "backward")
_SIGNS = {"mask": "the mask", "id": "the runs of one id", "frames": "the blank frames", "lengths": "the lengths"}
_GROUPING = (
    "sequences of similar length into the same batch, with a batch sampler that sorts by length or the Trainer's "
    "option to group by length. That changes which samples are trained on together."
)


def padding(context: Context) -> Finding | None:
    """Report the time that trimming, or grouping by length, would save."""
    waste = find_waste(context.record)
    if waste is None or not waste.removable:
        return None
    share = context.share(_wasted_s(context, waste))
    padded_share = 1 - waste.padding.tokens / waste.sequences.positions
    return Finding(
        FindingKind.PADDING,
        title=f"{percent(padded_share)} of each batch is padding, which costs {percent(share)} of the loop's time",
        evidence=_describe(waste),
        advice=_advise(context.record, waste),
        share=share,
        location=_location(context.record, waste),
    )


def _wasted_s(context: Context, waste: Waste) -> float:
    """Return the seconds that removing the padding would save.

    The loop cannot get shorter than the host's own work, which the GPU's work on padding may have been hiding.
    """
    steps = context.training if waste.sequences.training else context.evaluation
    fixed_s = waste.fixed_s * steps.steps
    if not context.record.on_gpu:
        return waste.removable * max(0.0, steps.seconds_in(*_PASSES) - fixed_s)
    wasted_s = waste.removable * sum(steps.busy[phase] for phase in _PASSES)
    host_s = fixed_s
    if 1 - context.busy >= WAITING_SHARE:
        between_steps = context.samples_in("data") + context.samples_in("other")
        host_s += total_s(sample for sample in between_steps if not sample.worker)
    return min(wasted_s, context.judged.seconds - host_s)


def _describe(waste: Waste) -> str:
    found = waste.padding
    unit = "frames" if found.sign == "frames" else "tokens"
    about = "" if found.fixed_width else "about "
    return (
        f"Going by {_SIGNS[found.sign]} in {waste.sequences.batches} batches, a sequence has "
        f"{number(found.mean_length)} {unit} on average and {number(found.longest)} at most, but is padded to "
        f"{about}{number(found.width)}."
    )


def _advise(record: Record, waste: Waste) -> str:
    if not waste.trimming_helps:
        return f"Trimming gains little, since most batches hold a long sequence. Put {_GROUPING}"
    advice = "Pad each batch only to its own longest sequence."
    if record.padded_at and re.search(r"max_length[\"']|pad_to_max_length", record.padded_at.source):
        advice += ' Tokenize whole batches with padding="longest", or leave the padding to DataCollatorWithPadding.'
    elif waste.padding.in_loader:
        advice += " A collate function can drop the columns that are padding in every row."
    if record.model.compiled:
        advice += " Round that length up to a multiple of 64, so that the compiled model sees few shapes."
    if waste.grouping_helps:
        advice += f" To gain more, put {_GROUPING}"
    return advice


def _location(record: Record, waste: Waste) -> Location | None:
    loader = main_loader(record) if waste.padding.in_loader else None
    in_loader = (loader.reads_at or loader.used_at) if loader else None
    return record.padded_at or in_loader or record.model.called_at
