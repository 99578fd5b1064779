"""How much of a step's work is padding that could be removed, and by which means."""

from __future__ import annotations

from typing import NamedTuple

from nbgpudiag.record.model import Record
from nbgpudiag.record.sequences import Padding, Sequences

MIN_BATCHES = 3  # one or two may be short by chance
MIN_TRIMMED_SHARE = 0.25  # of the positions; less cannot cost the 20 % of a loop that makes a cause major
# Grouping changes which samples share a batch, so it must be worth more. Padding to the longest row of lengths that
# spread evenly over a factor of four wastes less than this, and is ordinary practice.
MIN_PADDING_SHARE_TO_GROUP = 0.4
MIN_GROUPED_SHARE = 0.25  # of the positions that trimming leaves
# What Python and PyTorch's dispatcher take for one module's forward and backward pass, however short its input.
# Measured on transformers on a server's core, where it is from 0.1 to 0.2 ms.
MODULE_CALL_S = 1.5e-4


class Waste(NamedTuple):
    """Shares of the forward and backward passes' arithmetic."""

    sequences: Sequences
    padding: Padding
    by_trimming: float
    by_both: float  # trimming and grouping by length
    trimming_helps: bool
    grouping_helps: bool

    @property
    def removable(self) -> float:
        """The share that goes away with the means that are worth advising."""
        if self.grouping_helps:
            return self.by_both
        return self.by_trimming if self.trimming_helps else 0.0

    @property
    def fixed_s(self) -> float:
        """The host's seconds in a step's passes that do not depend on the length."""
        return (self.sequences.module_calls or 0) * MODULE_CALL_S


def find_waste(record: Record) -> Waste | None:
    """Returns None unless several batches were seen to be padded."""
    sequences = record.sequences
    if sequences is None or sequences.padding is None or sequences.batches < MIN_BATCHES:
        return None
    padding = sequences.padding
    work_share = 1.0 if sequences.work_share is None else sequences.work_share
    trimmed_share = 1 - padding.trimmed / sequences.positions
    is_ragged = 1 - padding.tokens / padding.trimmed >= MIN_PADDING_SHARE_TO_GROUP
    return Waste(
        sequences,
        padding,
        by_trimming=work_share * trimmed_share,
        by_both=work_share * (1 - padding.grouped / sequences.positions),
        trimming_helps=trimmed_share >= MIN_TRIMMED_SHARE,
        grouping_helps=is_ragged and 1 - padding.grouped / padding.trimmed >= MIN_GROUPED_SHARE,
    )
