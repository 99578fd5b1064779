"""What stands in for a statement in the rerun of a ceiling: its first result, or the first round of its loop."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "_nbgpudiag_reuse"  # the builtin under which the edited statement finds a `Reuse`
MOST_SHAPES = 64  # results that are kept, which bounds the memory where every batch has another shape


class _Tied(torch.autograd.Function):
    """A kept tensor that still depends on the statement's inputs, so that the backward pass before it still runs."""

    @staticmethod
    def forward(context: Any, kept: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        context.layouts = [(one.shape, one.dtype, one.device) for one in inputs]
        return kept.clone()

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in context.layouts)


class Reuse:
    """The results of one expression. `inputs` are the values of the variables that it reads.

    An array's shape may follow from those of the inputs, so a result with one is kept for each set of input shapes.
    """

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._by_shape = False

    @property
    def has_run(self) -> bool:
        return bool(self._results)

    def has(self, *inputs: Any) -> bool:
        return self._key(inputs) in self._results

    def keep(self, result: Any, *inputs: Any) -> Any:
        self._by_shape = any(getattr(leaf, "ndim", 0) for leaf in tree_leaves(result))
        if len(self._results) < MOST_SHAPES:
            self._results[self._key(inputs)] = tree_map_only(torch.Tensor, _without_graph, result)
        return result

    def result(self, *inputs: Any) -> Any:
        kept = self._results[self._key(inputs)]
        sources = [one for one in inputs if isinstance(one, torch.Tensor) and one.requires_grad]

        def tied(tensor: torch.Tensor) -> torch.Tensor:
            return _Tied.apply(tensor, *sources) if tensor.requires_grad else tensor

        if isinstance(kept, tuple):
            return tree_map_only(torch.Tensor, tied, kept)
        return tied(kept) if isinstance(kept, torch.Tensor) else kept

    def _key(self, inputs: tuple[Any, ...]) -> Hashable:
        return tuple(one.shape for one in inputs if isinstance(one, torch.Tensor)) if self._by_shape else ()

    @staticmethod
    def first_round(items: Iterable[Any], *filled: Any) -> Iterator[Any]:
        """Yield the first item. The lists in `filled` then repeat what it added, to have their usual length."""
        lists = [(one, len(one)) for one in filled if isinstance(one, list)]
        remaining = iter(items)
        yield from itertools.islice(remaining, 1)
        if lists:
            skipped = len(items) - 1 if hasattr(items, "__len__") else sum(1 for _ in remaining)  # type: ignore[arg-type]
            for one, length in lists:
                one.extend(one[length:] * skipped)


def has_first_result() -> bool:
    """Whether this is the rerun of a ceiling, and its statement has been computed."""
    results = getattr(builtins, NAME, None)
    return results is not None and results.has_run


def _without_graph(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
