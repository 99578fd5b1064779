"""Adding up each model's figures, for a run that trains several one after another."""

from __future__ import annotations

from dataclasses import dataclass

from nbgpudiag.record.model import Span


@dataclass
class TurnTotals:
    """The totals of consecutive steps in which no new model began."""

    start_s: float
    seconds: float = 0.0  # of all stages, but for the time outside the loop
    steps: int = 0  # that trained, those of the warm-up included
    steady_s: float = 0.0
    steady_steps: int = 0
    steady_samples: int = 0
    gpu_bytes: int | None = None

    def add(self, span: Span) -> None:
        if span.stage == "outside":
            return
        self.seconds += span.seconds
        if span.stage == "training":
            self.steady_s += span.seconds
            self.steady_steps += span.steps
            self.steady_samples += span.samples
            # The lowest, since a reading after the last step may include the next model.
            self.gpu_bytes = min(filter(None, (self.gpu_bytes, span.gpu_bytes)), default=None)

    def forget_steady_steps(self) -> None:
        """The steps so far have turned out to be warm-up."""
        self.steady_s = 0.0
        self.steady_steps = 0
        self.steady_samples = 0
