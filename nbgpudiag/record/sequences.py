"""What a few batches showed of a sequence model's input: its tokens, and its padding."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# What showed the padding: a mask, a run of one id, frames of one value, or the rows' lengths.
PaddingSign = Literal["mask", "id", "frames", "lengths"]
BatchKey = str  # a tensor's key in a dict, or its index in a list or tuple, as a Python literal
WHOLE_BATCH: BatchKey = ""  # the batch is that tensor itself


@dataclass(frozen=True)
class Marker:
    """A tensor of a batch that holds `fill` wherever there is padding."""

    key: BatchKey
    fill: float
    dimensions: int


@dataclass(frozen=True)
class PaddedGroup:
    """The tensors of a loader's batch that share one padded length, and those of them that mark the padding."""

    keys: tuple[BatchKey, ...]
    markers: tuple[Marker, ...]
    axis: int  # along which a sequence runs
    leading: bool  # the padding comes before the sequence


@dataclass(frozen=True)
class Padding:
    """The padding of the batches that were looked at. Counts are a step's, and lengths are of its largest input."""

    sign: PaddingSign
    tokens: float  # the positions that are not padding
    trimmed: float  # the positions left without the columns that are padding in every row
    grouped: float  # and those left if rows of similar length also shared a batch
    width: float  # the mean length to which the rows are padded
    mean_length: float
    longest: int
    fixed_width: bool  # all batches had the same
    in_loader: bool  # a DataLoader's batches are already padded
    groups: tuple[PaddedGroup, ...] = ()  # empty unless those batches are tensors, or flat containers


@dataclass(frozen=True)
class Sequences:
    """The input of a model that works on sequences. A position is one token or frame, whether real or padding."""

    batches: int  # that were looked at
    training: bool  # whether their steps trained
    positions: float  # in a step
    padding: Padding | None = None  # None if there was none, or if the values were never on the host
    values_seen: bool = False
    work_share: float | None = None  # of the layers' arithmetic, the part that is done for every position
    module_calls: int | None = None  # in a forward pass

    @property
    def tokens(self) -> float | None:
        """A step's positions that are not padding."""
        if self.padding:
            return self.padding.tokens
        return self.positions if self.values_seen else None
