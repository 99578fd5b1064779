"""The batches that an iterator has produced and no step has consumed yet."""

from __future__ import annotations

from collections import deque

MAX_PENDING = 4096  # bounds memory in a loop that fetches and never computes


class BatchQueue:
    """One iterator's unconsumed batches."""

    def __init__(self) -> None:
        self.pending: deque[int] = deque(maxlen=MAX_PENDING)  # each batch's size, or -1 if that is unknown
        self.alive = True  # the iterator may produce more
        self.trained = False  # one of its batches led to a backward pass
