"""Writing a collate function that drops the columns which are padding in every row."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nbgpudiag.record.sequences import WHOLE_BATCH, Marker, PaddedGroup

COLLATE_NAME = "collate_and_trim"


def collate_function(groups: Sequence[PaddedGroup], collate: str) -> list[str]:
    """Return the lines of a function that trims the batches which the expression `collate` makes."""
    is_sequence = groups[0].keys[0].isdigit()
    lines = [f"batch = list({collate}(rows))" if is_sequence else f"batch = {collate}(rows)"]
    for group in groups:
        lines += _trimming(group)
    return [f"def {COLLATE_NAME}(rows):", *(f"    {line}" for line in (*lines, "return batch"))]


def _trimming(group: PaddedGroup) -> list[str]:
    real = " | ".join(_real_columns(marker, group.axis) for marker in group.markers)
    if len(group.markers) > 1:
        real = f"({real})"
    bound = f"start = {real}.nonzero().min()" if group.leading else f"end = {real}.nonzero().max() + 1"
    index = ":, " * group.axis + ("start:" if group.leading else ":end")
    if len(group.keys) == 1:
        tensor = _tensor(group.keys[0])
        return [bound, f"{tensor} = {tensor}[{index}].contiguous()"]
    return [bound, f"for key in [{', '.join(group.keys)}]:", f"    batch[key] = batch[key][{index}].contiguous()"]


def _real_columns(marker: Marker, axis: int) -> str:
    """An expression for whether each column is real in any row."""
    fill = f'float("{marker.fill}")' if math.isinf(marker.fill) else repr(marker.fill).removesuffix(".0")
    other_axes = [other for other in reversed(range(marker.dimensions)) if other != axis]
    return f"({_tensor(marker.key)} != {fill})" + "".join(f".any({other})" for other in other_axes)


def _tensor(key: str) -> str:
    return "batch" if key == WHOLE_BATCH else f"batch[{key}]"
