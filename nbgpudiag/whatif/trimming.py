"""Dropping the columns that are padding in every row: from a loader's batches, or from what a model is given."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbgpudiag import frameworks
from nbgpudiag.measure.data import batches
from nbgpudiag.measure.data.padded_batches import MAX_TENSORS, Padded, find_padded, see_batch
from nbgpudiag.measure.data.padding_signs import Seen, is_readable, see
from nbgpudiag.whatif.loader_overrides import Replace


class TrimmingCollate:
    """A collate function that trims the batches of another. A class, so that spawned workers can unpickle it."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, rows: Any) -> Any:
        batch = self._collate(rows)
        return trimmed(batch, find_padded(see_batch(batch)))


class CallTrimmer:
    """Trims the input of each outermost module, for batches that the loop pads itself.

    Its padding is read on the host, from that input or from what was last copied to the GPU. The loop may hold labels
    that the model is not given, so outputs for each position get their old length back.
    """

    def __init__(self) -> None:
        self._copied: list[Seen] = []
        self._inside = False
        self._tokenizer_trims = False  # so nothing is left to look for

    def install(self, replace: Replace) -> None:
        for module, name in filter(None, (framework.tokenizer_class for framework in frameworks.FRAMEWORKS)):
            if module in sys.modules:
                self._tokenize_to_longest(replace, getattr(sys.modules[module], name))
        for name in ("to", "cuda"):
            replace(torch.Tensor, name, self._noting_copies(getattr(torch.Tensor, name)))
        original: Any = torch.nn.Module._call_impl

        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self._inside or self._tokenizer_trims or isinstance(module, torch.nn.modules.loss._Loss):
                return original(module, *args, **kwargs)
            padded = find_padded(see_batch((args, kwargs))) or find_padded(self._copied)
            self._copied = []
            args, kwargs = trimmed((args, kwargs), padded)
            self._inside = True
            try:
                output = original(module, *args, **kwargs)
            finally:
                self._inside = False
            has_own_loss = isinstance(output, dict) and output.get("loss") is not None
            return output if has_own_loss else _map_tensors(output, lambda tensor: _restore(tensor, padded))

        replace(torch.nn.Module, "_call_impl", call)

    def _tokenize_to_longest(self, replace: Replace, tokenizer_class: type) -> None:
        """Make tokenizers pad a batch only to its longest text, which saves their time too."""
        original = tokenizer_class.__call__

        def tokenize(tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            texts = args[0] if args else kwargs.get("text")
            is_batch = isinstance(texts, list | tuple) and not kwargs.get("is_split_into_words")
            if is_batch and kwargs.get("padding") == "max_length":
                kwargs["padding"] = "longest"
                self._tokenizer_trims = True
            return original(tokenizer, *args, **kwargs)

        replace(tokenizer_class, "__call__", tokenize)

    def _noting_copies(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def copy_tensor(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            result = original(tensor, *args, **kwargs)
            if not (self._inside or self._tokenizer_trims) and result.is_cuda and is_readable(tensor):
                self._copied = [*self._copied[1 - MAX_TENSORS :], see(tensor)]
            return result

        return copy_tensor


def trimmed(batch: Any, padded: Sequence[Padded]) -> Any:
    """Return a batch of the same structure, in which each tensor with a padded length is cut to the kept columns."""
    shorter = [one for one in padded if one.kept < one.width]
    return _map_tensors(batch, lambda tensor: _cut(tensor, shorter)) if shorter else batch


def _cut(tensor: torch.Tensor, padded: Sequence[Padded]) -> torch.Tensor:
    for one in padded:
        if axes := _time_axes(tensor, one):
            for axis in axes:
                tensor = tensor.narrow(axis, one.width - one.kept if one.leading else 0, one.kept)
            return tensor.contiguous()
    return tensor


def _time_axes(tensor: torch.Tensor, padded: Padded) -> list[int]:
    """A mask for attention has two, for the queries and the keys."""
    shape = tuple(batches.shape_of(tensor) or ())
    width = padded.width
    is_causal_mask = shape == (width, width) and padded.rows != width
    is_pair_mask = shape == (padded.rows, width, width) and tensor.dtype == torch.bool
    if is_causal_mask or is_pair_mask or shape == (padded.rows, 1, width, width):
        return [-2, -1]
    if shape in ((padded.rows, 1, 1, width), (1, width)):  # broadcast over the heads, or over the rows
        return [-1]
    axis = padded.axis_in(shape)
    return [] if axis is None else [axis]


def _restore(output: torch.Tensor, padded: Sequence[Padded]) -> torch.Tensor:
    """Pad an output with zeros again. One of two dimensions is left alone, as it may be the scores of the classes."""
    for one in padded:
        axis = one._replace(width=one.kept).axis_in(tuple(output.shape)) if output.dim() == 3 else None
        if axis is not None and one.kept < one.width:
            missing = one.width - one.kept
            later_axes = (0, 0) * (output.dim() - 1 - axis)
            return torch.nn.functional.pad(output, (*later_axes, *((missing, 0) if one.leading else (0, missing))))
    return output


def _map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Return a copy of the containers around `value`'s tensors, with each tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict | UserDict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = _map_tensors(item, change)
        return mapping
    if isinstance(value, list | tuple):
        items = [_map_tensors(item, change) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(instance, field.name, _map_tensors(getattr(value, field.name), change))
        return instance
    return value
