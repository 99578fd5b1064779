"""The work of one training step, estimated in the ordinary run from the shapes in its autograd graph."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class GraphWork:
    """Both passes of a step. Work outside the graph, such as the optimizer's or that under `no_grad`, is missing."""

    # These two are None if the graph has a node that may hide matrix work, such as a custom function or attention.
    matrix_flops: int | None
    matrix_bytes: int | None  # that the matrix products and convolutions read and write
    halved_bytes: int  # moved by the other operations that autocast would run in half precision
    kept_bytes: int  # moved by those that it would leave as they are
    cast_bytes: int  # that its casts would move in addition
