"""Embedding tables and their optimizer, as frozen dataclasses."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class EmbeddingTable:
    """A trained table with a dense gradient, which the step uses only to look a few rows up."""

    name: str  # its path in the model, or else its variable; empty if it has neither
    rows: int
    width: int
    lookups: int  # in one step; repeats count, so it uses at most this many rows

    @property
    def elements(self) -> int:
        return self.rows * self.width


@dataclass(frozen=True)
class TableOptimizer:
    """The optimizer that updates the largest table, with that table's settings."""

    name: str  # its class, such as "AdamW"
    weight_decay: bool = False
    momentum: bool = False
    fused: bool = False
    group: int = 0  # the table's index in its `param_groups`

    @property
    def accepts_sparse(self) -> bool:
        """Whether it needs no change for sparse gradients. SGD takes them with momentum, but gains nothing then."""
        return self.name in ("SGD", "Adagrad") and not (self.weight_decay or self.momentum or self.fused)

    @property
    def sparse_counterpart(self) -> str:
        """The class in `torch.optim` that comes closest to it and takes sparse gradients."""
        return self.name if self.name in ("SGD", "Adagrad") else "SparseAdam"
