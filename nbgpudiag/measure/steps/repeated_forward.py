"""Taking many module calls in quick succession as one forward pass, as when a loop calls its model for each token."""

from __future__ import annotations

from typing import Any

import torch

from nbgpudiag.measure.steps.boundaries import StepBoundaries
from nbgpudiag.measure.timing.phase_tracker import PhaseTracker

DENSE_CALLS_S = 0.001  # calls that are further apart can afford the full path


class RepeatedForward:
    """Hears of each outermost module call on the training thread."""

    def __init__(self, tracker: PhaseTracker, boundaries: StepBoundaries) -> None:
        self._tracker = tracker
        self._boundaries = boundaries
        self._now = tracker.clock.now
        self._called_at = 0.0
        self.is_under_way = False

    def try_begin(self, module: torch.nn.Module, inputs: Any) -> bool:
        """Take this call, if it is only one more of many. Returns whether `end` must follow."""
        previous_at = self._called_at
        self._called_at = self._now()
        is_dense = self._called_at - previous_at < DENSE_CALLS_S
        self.is_under_way = is_dense and self._boundaries.is_repeat(id(module), torch.is_grad_enabled(), inputs)
        if self.is_under_way:
            self._tracker.before_repeat()
        return self.is_under_way

    def end(self) -> None:
        self.is_under_way = False
        self._boundaries.computed(self._tracker.after_repeat())
