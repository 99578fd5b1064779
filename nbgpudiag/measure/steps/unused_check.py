"""Choosing the few steps in which batches are followed to the loss. A run is checked once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbgpudiag.measure.data.loaders import Pass
from nbgpudiag.measure.data.unused_batches import UnusedBatchTracker
from nbgpudiag.measure.steps.step import Step
from nbgpudiag.measure.timing.phase_tracker import DATA, ZERO_GRAD, PhaseTracker

SETTLING_BATCHES = 2  # a loop may well use its first batches for a preview or for set-up


class UnusedBatchCheck:
    """Starts a `follower` once training has settled, and stores its verdict with the loader."""

    def __init__(self, tracker: PhaseTracker, on_error: Callable[[Exception], None]) -> None:
        self._tracker = tracker
        self._on_error = on_error
        self.follower: UnusedBatchTracker | None = None
        self.done = False

    def after_fetch(self, batches: Pass, batch: Any, ended: bool, step: Step | None) -> None:
        """Follow `batch`, unless the loop fetches ahead or from several loaders: then no verdict would be safe."""
        totals = batches.totals
        is_only_batch = not ended and len(batches.pending) == 1 and step is not None and step.queues == [batches]
        if not self.follower:
            is_training = step is not None and step.training
            if not (is_only_batch and is_training and totals and totals.batches > SETTLING_BATCHES):
                return
            self.follower = UnusedBatchTracker(lambda: self._tracker.state in (DATA, ZERO_GRAD), self._on_error)

        if is_only_batch:
            self.follower.follow(batch)
        else:
            self.follower.finish()
        if self.follower.gone and totals:
            totals.unused = self.follower.unused
            self.follower = None
            self.done = True

    def stop(self, *_: Any) -> None:
        """Let go of the batches that are being followed."""
        if self.follower:
            self.follower.finish()
