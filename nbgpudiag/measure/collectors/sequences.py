"""The tokens and padding of a sequence model's batches."""

from __future__ import annotations

from dataclasses import replace
from statistics import fmean

from nbgpudiag.measure.collectors.collector import Collector, add_overhead
from nbgpudiag.measure.measurement import Measurement
from nbgpudiag.measure.steps.sequence_watch import Look, work_share
from nbgpudiag.record.model import Location, Record
from nbgpudiag.record.sequences import Padding, Sequences
from nbgpudiag.runtime import user_code

# What makes padding, the most telling first: to a fixed length, and to the longest row.
_PADS_TO_FIXED_LENGTH = (r"""padding["']?\s*[=:]\s*["']max_length""", r"pad_to_max_length\s*=\s*True")
_PADS = (
    r"\b(pad_sequences?|DataCollatorWithPadding|DataCollatorForSeq2Seq)\(",
    r"""\bpadding\s*=\s*(True|["']longest)""",
    r"\.pad\(",
    r"\+\s*\[[\w.]+\]\s*\*\s*\(.*-",  # as in `ids + [PAD] * (MAX - len(ids))`
)


class SequenceCollector(Collector):
    """Fills `Record.sequences` and `Record.padded_at`. Reruns need neither."""

    loss = "Tokens and padding were not counted"

    def __init__(self, measurement: Measurement) -> None:
        super().__init__(measurement)
        self._watch = measurement.dispatcher.sequence_watch
        self._places: dict[bool, Location | None] = {}  # by whether the width is fixed

    def start(self) -> None:
        if self.measurement.options.counts_operations:
            self._watch.start(self.note_failure)

    def contribute(self, record: Record) -> Record:
        training = bool(self._watch.looks[True])
        sequences = _summarize(list(self._watch.looks[training]), training)
        padding = sequences.padding if sequences else None
        padded_at = self._place(padding.fixed_width, record) if padding else None
        return add_overhead(replace(record, sequences=sequences, padded_at=padded_at), self._watch.cost_s)

    def _place(self, fixed_width: bool, record: Record) -> Location | None:
        """The line that seems to make the padding. It may have run long before the cell, so it is found by its text."""
        if fixed_width not in self._places:
            files = self._watch.files + [loader.reads_at.file for loader in record.loaders if loader.reads_at]
            patterns = (*_PADS_TO_FIXED_LENGTH, *_PADS) if fixed_width else _PADS
            places = (user_code.search(pattern, files) for pattern in patterns)
            self._places[fixed_width] = next(filter(None, places), None)
        return self._places[fixed_width]


def _summarize(looks: list[Look], training: bool) -> Sequences | None:
    """Sum up what was seen of each batch. None unless that shows a model that works on sequences."""
    looks = [look for look in looks if look.positions]
    with_layers = [(share, look.layers) for look in looks if (share := work_share(look)) is not None and look.layers]
    share, layers = max(with_layers, key=lambda pair: pair[0], default=(None, None))
    padding = _padding(looks)
    # Where no layer can be seen, as in a compiled model, zeros alone do not show that the input is sequences.
    if not share and (padding is None or padding.sign == "frames" or (layers and padding.sign == "id")):
        return None
    return Sequences(
        batches=len(looks),
        training=training,
        positions=fmean(look.positions for look in looks),
        padding=padding,
        values_seen=all(look.values_seen for look in looks),
        work_share=share,
        module_calls=layers.module_calls if layers else None,
    )


def _padding(looks: list[Look]) -> Padding | None:
    """The batches' padding, and what trimming them or grouping rows by length would leave. None if they have none."""
    padded = [look for look in looks if look.padded]
    if 2 * len(padded) < len(looks) or not padded:  # a run of equal values in a few batches is chance
        return None
    largest = [look.padded[0] for look in padded]
    lengths = sorted((length for one in largest for length in one.lengths), reverse=True)
    if lengths[0] == lengths[-1] and largest[0].sign != "mask":  # such as features that are never set
        return None
    unpadded = sum(look.positions for look in looks if not look.padded)
    everything = [one for look in padded for one in look.padded]
    tokens = unpadded + sum(sum(one.lengths) for one in everything)
    trimmed = unpadded + sum(one.rows * one.kept for one in everything)
    rows = largest[0].rows
    sorted_batches = [lengths[start : start + rows] for start in range(0, len(lengths), rows)]
    sorted_positions = sum(max(batch) * len(batch) for batch in sorted_batches)
    saved_by_grouping = max(0, sum(one.rows * max(one.lengths) for one in largest) - sorted_positions)
    groups = [one.group for one in padded[-1].padded if one.group]
    in_loader = all(look.in_loader for look in padded)
    return Padding(
        sign=largest[0].sign,
        tokens=tokens / len(looks),
        trimmed=trimmed / len(looks),
        grouped=(trimmed - saved_by_grouping) / len(looks),
        width=fmean(one.width for one in largest),
        mean_length=fmean(lengths),
        longest=lengths[0],
        fixed_width=len({one.width for one in largest}) == 1,
        in_loader=in_loader,
        groups=tuple(groups) if in_loader and len(groups) == len(padded[-1].padded) else (),
    )
