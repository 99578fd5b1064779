"""Deciding from the signs in a batch's tensors which of them are padded, and how far."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch

from nbgpudiag.measure.data import batches
from nbgpudiag.measure.data.padding_signs import Seen, Sign, is_readable, see
from nbgpudiag.record.sequences import WHOLE_BATCH, BatchKey, Marker, PaddedGroup, PaddingSign
from nbgpudiag.runtime import passive

MAX_TENSORS = 16  # of one batch, which bounds the cost of a look
MAX_DISAGREEMENT = 2  # positions: a real last token may be the id that pads, and labels may be shifted by one


class Padded(NamedTuple):
    """The sequences of one batch that share a padded length."""

    sign: PaddingSign
    axis: int
    width: int
    leading: bool
    lengths: tuple[int, ...]
    kept: int  # the columns that are real in some row of some tensor
    group: PaddedGroup | None = None  # None unless the tensors lie directly in the batch

    @property
    def rows(self) -> int:
        return len(self.lengths)

    @property
    def positions(self) -> int:
        return self.rows * self.width

    def axis_in(self, shape: tuple[int, ...]) -> int | None:
        """The axis of time in a tensor of this shape, or None if it has no value for each of these positions."""
        layouts = {1: shape[:2], 0: shape[1::-1], 2: shape[::2] if len(shape) == 3 else ()}
        for axis in (self.axis, *layouts):
            if tuple(layouts[axis]) == (self.rows, self.width):
                return axis
        return None


def named_leaves(batch: Any, name: str = "", depth: int = 0) -> Iterator[tuple[BatchKey | None, str, Any]]:
    """Yield the values in a batch, each after the `key` and the `name` that `Seen` describes."""
    if passive.is_a(batch, torch.Tensor):
        yield WHOLE_BATCH, name, batch
        return
    if UserDict in type(batch).__mro__:
        batch = passive.attribute(batch, "data")
    entries: list[tuple[Any, Any]]
    if passive.is_a(batch, dict):
        entries = list(islice(dict.items(batch), batches.MAX_WIDTH))
    elif passive.is_a(batch, (list, tuple)):
        entries = list(enumerate(passive.items(batch, batches.MAX_WIDTH)))
    else:
        yield from ((None, name, leaf) for leaf in batches.leaves(batch, depth))
        return
    for key, value in entries:
        inner_name = key.lower() if type(key) is str else name
        if passive.is_a(value, torch.Tensor):
            yield (repr(key) if not depth and type(key) in (str, int) else None), inner_name, value
        elif depth < batches.MAX_DEPTH:
            yield from named_leaves(value, inner_name, depth + 1)


def see_batch(batch: Any) -> list[Seen]:
    """Describe the tensors of a batch that are on the host."""
    readable = (entry for entry in named_leaves(batch) if is_readable(entry[2]))
    return [see(tensor, key, name) for key, name, tensor in islice(readable, MAX_TENSORS)]


def find_padded(tensors: Sequence[Seen]) -> list[Padded]:
    """Return the padded sequences among one batch's tensors, the largest first. A translation has two."""
    by_size: dict[tuple[int, int], list[tuple[Seen, Sign]]] = {}
    for tensor in tensors:
        for sign in tensor.signs:
            by_size.setdefault((len(sign.lengths), sign.width), []).append((tensor, sign))
    found = [padded for signs in by_size.values() if (padded := _from_signs(signs, tensors))]
    return sorted(found or _from_lengths(tensors), key=lambda padded: padded.positions, reverse=True)


def _from_signs(signs: list[tuple[Seen, Sign]], tensors: Sequence[Seen]) -> Padded | None:
    """Choose the sign that leads among those of one size, and describe the padding by it.

    A mask is exact, so it is preferred. But it can be read from either side, and not all that looks like one is one.
    """
    values = [sign for _, sign in signs if sign.kind in ("id", "frames")]
    masks = [(tensor, sign) for tensor, sign in signs if sign.kind == "mask"]
    confirmed = [sign for _, sign in masks if any(_agree(sign, other) for other in values)]
    plausible = [sign for tensor, sign in masks if _is_plausible_mask(tensor, sign, tensors)]
    lead = next(iter(confirmed or values or plausible), None)
    if lead is None:
        return None
    assert lead.kind != "labels"
    # A mask that says otherwise marks something else, such as the second sentence of a pair.
    marking = [(tensor, sign) for tensor, sign in signs if _marks_padding(sign, lead, confirmed)]
    kept = max(max(sign.lengths) for _, sign in marking)
    padded = Padded(lead.kind, lead.axis, lead.width, lead.leading, lead.lengths, kept)
    return padded._replace(group=_group(padded, marking, tensors))


def _marks_padding(sign: Sign, lead: Sign, confirmed: list[Sign]) -> bool:
    return sign.leading == lead.leading and (sign.kind != "mask" or sign is lead or sign in confirmed)


def _agree(mask: Sign, values: Sign) -> bool:
    pairs = zip(mask.lengths, values.lengths)
    return mask.leading == values.leading and all(0 <= one - other <= MAX_DISAGREEMENT for one, other in pairs)


def _is_plausible_mask(mask: Seen, sign: Sign, tensors: Sequence[Seen]) -> bool:
    """Whether to trust a mask although the values under it vary. Zeros before ones may be token types or a prompt."""
    size = {len(sign.lengths), sign.width}
    masked = [tensor for tensor in tensors if tensor is not mask and size <= set(tensor.shape)]
    if not masked:
        return False
    if "attention_mask" in mask.name:
        return sign.fill <= 0
    if sign.leading:
        return False
    if "pad" in mask.name or sign.fill <= 0:
        return True
    return mask.dtype == torch.bool and any(len(tensor.shape) == 3 for tensor in masked)


def _group(padded: Padded, marking: list[tuple[Seen, Sign]], tensors: Sequence[Seen]) -> PaddedGroup | None:
    sharing = [tensor for tensor in tensors if padded.axis_in(tensor.shape) is not None]
    keys = tuple(tensor.key for tensor in sharing if tensor.key is not None)
    if len(keys) < len(sharing) or any(padded.axis_in(tensor.shape) != padded.axis for tensor in sharing):
        return None
    # The lead's own lengths stand for those of all tensors that agree with it.
    lead = next(sign for _, sign in marking if sign.kind == padded.sign and sign.lengths == padded.lengths)
    markers = tuple(
        Marker(tensor.key, float(sign.fill), len(tensor.shape))
        for tensor, sign in marking
        if tensor.key is not None and (sign is lead or not _agree(lead, sign))
    )
    return PaddedGroup(keys, markers, padded.axis, padded.leading)


def _from_lengths(tensors: Sequence[Seen]) -> list[Padded]:
    """Find padding from a vector of lengths. There must be just one, and just one width that it can describe."""
    vectors = [tensor.lengths for tensor in tensors if tensor.lengths]
    if len(vectors) != 1:
        return []
    (lengths,) = vectors
    widths = {tensor.shape[1] for tensor in tensors if len(tensor.shape) > 1 and tensor.shape[0] == len(lengths)}
    widths = {width for width in widths if width >= max(lengths)}
    if len(widths) != 1 or min(lengths) < 0 or min(lengths) in widths or not any(lengths):
        return []
    return [Padded("lengths", 1, widths.pop(), False, lengths, max(lengths))]
