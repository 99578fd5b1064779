"""Reading the signs of padding in one tensor on the host. A sign holds no tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from nbgpudiag.measure.data import batches
from nbgpudiag.record.sequences import BatchKey

MIN_WIDTH = 8  # a shorter row is more likely a few features than a sequence, and has little to trim
# These two bound the cost of a look to some milliseconds. A larger tensor is more likely a data set than a batch.
MAX_ROWS = 4096
MAX_ELEMENTS = 1 << 24
# The fill may occur within a sequence, as an end-of-text id that also pads does. In sparse features it is common there.
MAX_INNER_FILL_SHARE = 0.05
MAX_EMPTY_ROW_SHARE = 0.125  # a text may be empty, but many empty rows mean that the axes were mistaken
IGNORED_LABEL = -100  # PyTorch's default `ignore_index`, which also hides prompts and so proves no padding

Array = np.ndarray[Any, Any]

_WHOLE_TYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_TYPES = (*_WHOLE_TYPES, torch.float16, torch.bfloat16, torch.float32, torch.float64)
# The axes of the rows and of time, the usual layout first: batch first, time first, and channels before time.
_LAYOUTS = {2: ((0, 1), (1, 0)), 3: ((0, 1), (1, 0), (0, 2))}


class Sign(NamedTuple):
    """One reading of a tensor as padded sequences."""

    kind: Literal["mask", "id", "frames", "labels"]
    axis: int  # of time
    width: int
    leading: bool
    fill: float
    lengths: tuple[int, ...]  # of each row, without its padding


class Seen(NamedTuple):
    """What is kept of one tensor."""

    key: BatchKey | None  # None unless it lies directly in the batch
    name: str  # the key of the innermost dict around it, in lower case; or empty
    shape: tuple[int, ...]
    dtype: torch.dtype
    signs: tuple[Sign, ...] = ()
    lengths: tuple[int, ...] = ()  # the values of a vector whose name says that it holds lengths


def is_readable(value: Any) -> bool:
    """Whether this is a plain tensor of a batch's size, whose values can be read without waiting for a GPU."""
    if type(value) is not torch.Tensor:
        return False
    with batches.without_subclass_code():
        if not value.is_cpu or value.is_nested or value.layout != torch.strided or value.dtype not in _TYPES:
            return False
        if torch._C._functorch.is_functorch_wrapped_tensor(value):  # as under `vmap`
            return False
        return 1 <= value.dim() <= 3 and 0 < value.numel() <= MAX_ELEMENTS


def see(tensor: torch.Tensor, key: BatchKey | None = None, name: str = "") -> Seen:
    """Describe a tensor that `is_readable`."""
    with batches.without_subclass_code():
        seen = Seen(key, name, tuple(tensor.shape), tensor.dtype)
        values = _as_array(tensor.detach())
    if values.ndim > 1:
        return seen._replace(signs=_signs(values))
    is_named = "length" in name or name.rpartition("_")[2] in ("len", "lens")
    if is_named and not _is_real(values) and values.size <= MAX_ROWS:
        return seen._replace(lengths=tuple(values.tolist()))
    return seen


def _as_array(tensor: torch.Tensor) -> Array:
    """NumPy works on one thread, where PyTorch would wake a pool. `Tensor.numpy` would forbid resizing the tensor."""
    if tensor.dtype == torch.bool:
        tensor = tensor.view(torch.uint8)
    elif tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    return np.from_dlpack(tensor)


def _is_real(values: Array) -> bool:
    return bool(values.dtype.kind == "f")


def _signs(values: Array) -> tuple[Sign, ...]:
    """The signs in the first layout that has any."""
    if values.ndim == 3 and not _is_real(values):  # such as pixels or their classes
        return ()
    for row_axis, axis in _LAYOUTS[values.ndim]:
        if values.shape[axis] < MIN_WIDTH or values.shape[row_axis] > MAX_ROWS:
            continue
        rows = np.atleast_3d(np.moveaxis(values, (row_axis, axis), (0, 1)))
        if signs := tuple(_signs_in_rows(rows, axis)):
            return signs
    return ()


def _signs_in_rows(rows: Array, axis: int) -> Iterator[Sign]:
    """`rows` has the dimensions of rows, time and features."""
    trailing_fills = _fills(rows[:, -2:])
    leading_fills = _fills(rows[:, :2])
    if not trailing_fills and not leading_fills:  # where nearly every tensor without padding ends, at little cost
        return
    is_mask = _is_mask(rows)
    for leading, fills in ((False, trailing_fills), (True, leading_fills)):
        for fill in fills:
            lengths = _lengths(rows, fill, leading, is_mask)
            if lengths:
                yield Sign(_kind(rows, fill, is_mask), axis, rows.shape[1], leading, fill, lengths)
                break


def _fills(edge: Array) -> list[float]:
    """The commonest values that fill a row's outermost columns. Two, since most of a mask's rows may be full."""
    first = edge[:, :1, :1]
    constant = first[(edge == first).all((1, 2))]
    return [fill for fill, _ in Counter(constant.ravel().tolist()).most_common(2)]


def _is_mask(rows: Array) -> bool:
    """Whether the values are 0 and 1, or 0 and the large negative number of a mask that is added."""
    if rows.shape[2] > 1:
        return False
    lowest = rows.min()
    highest = rows.max()
    if (lowest, highest) != (0, 1) and not (highest == 0 and _is_real(rows)):
        return False
    return bool(((rows == lowest) | (rows == highest)).all())


def _lengths(rows: Array, fill: float, leading: bool, is_mask: bool) -> tuple[int, ...] | None:
    """Each row's length, or None unless `fill` is found on that side of the rows and hardly anywhere else."""
    real = (rows != fill).any(2)
    if leading:
        real = real[:, ::-1]
    lengths = np.where(real.any(1), real.shape[1] - real[:, ::-1].argmax(1), 0).tolist()
    if lengths.count(0) > MAX_EMPTY_ROW_SHARE * len(lengths):
        return None
    inner_fills = sum(lengths) - np.count_nonzero(real)
    if inner_fills > (0 if is_mask else MAX_INNER_FILL_SHARE * sum(lengths)) and fill != IGNORED_LABEL:
        return None
    has_border = _is_real(rows) and not real[:, 0].any()  # a picture is blank on both sides
    return None if has_border else tuple(lengths)


def _kind(rows: Array, fill: float, is_mask: bool) -> Literal["mask", "id", "frames", "labels"]:
    if is_mask:
        return "mask"
    if _is_real(rows):
        return "frames"
    return "labels" if fill == IGNORED_LABEL else "id"
