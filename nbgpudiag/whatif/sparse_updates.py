"""Letting any optimizer train a model with sparse gradients, in a rerun."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from nbgpudiag.measure.gradients.tables import describe_optimizer


class SparseUpdates:
    """A hook for before each optimizer's step, which updates the tables that the optimizer cannot."""

    def __init__(self) -> None:
        self._helpers: weakref.WeakKeyDictionary[torch.optim.Optimizer, dict[int, Any]] = weakref.WeakKeyDictionary()
        self._is_updating = False

    def __call__(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`args` begins with the optimizer. With a closure, as in Lightning, the gradients do not exist yet."""
        if self._is_updating:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._update(optimizer)
            return None

        def then_update() -> Any:
            loss = closure()
            self._update(optimizer)
            return loss

        return args[:1], kwargs | {"closure": then_update}

    def _update(self, optimizer: torch.optim.Optimizer) -> None:
        """Without its gradient, a table is passed over by the user's optimizer."""
        helpers = self._helpers.setdefault(optimizer, {})
        for group in optimizer.param_groups:
            for weight in filter(_has_sparse_gradient, group["params"]):
                if id(weight) not in helpers:
                    helpers[id(weight)] = _make_helper(optimizer, weight)
                if helper := helpers[id(weight)]:
                    helper.param_groups[0]["lr"] = group["lr"]  # which a scheduler may have changed
                    self._step(helper)
                    weight.grad = None

    def _step(self, helper: torch.optim.Optimizer) -> None:
        self._is_updating = True
        try:
            helper.step()
        finally:
            self._is_updating = False


def _make_helper(optimizer: torch.optim.Optimizer, weight: torch.Tensor) -> Any:
    """Return an optimizer for this table, or None if the user's own will do."""
    described = describe_optimizer(optimizer, id(weight))
    if described is None or described.accepts_sparse or described.name == "SparseAdam":
        return None
    return getattr(torch.optim, described.sparse_counterpart)([weight], lr=1.0)


def _has_sparse_gradient(weight: torch.Tensor) -> bool:
    return weight.grad is not None and weight.grad.is_sparse


def without_sparse_gradients(clip: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that clips gradients, so that it leaves out those that it cannot take."""

    def clip_dense(parameters: torch.Tensor | Iterable[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        weights = [parameters] if isinstance(parameters, torch.Tensor) else parameters
        return clip([weight for weight in weights if not _has_sparse_gradient(weight)], *args, **kwargs)

    return clip_dense
