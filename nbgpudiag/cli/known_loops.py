"""The self-test's training loops, whose true time in each phase is known."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader, Dataset

UTILIZATION = "GPU utilization"  # the one figure that is not a phase

_CALIBRATION_CYCLES = 50_000_000  # tens of milliseconds, far above the resolution of CUDA events
_CALIBRATION_WARM_UP_ROUNDS = 3  # these bring an idle GPU's clock up
_CALIBRATION_ROUNDS = 5
_MS_PER_S = 1000


@dataclass(frozen=True)
class LoopTiming:
    """One step's seconds of loading, and of computing in each pass."""

    name: str
    load_s: float
    forward_s: float
    backward_s: float
    waits_for_loss: bool  # the loop calls `.item()` at each step, so loading cannot hide behind kernels

    @property
    def step_s(self) -> float:
        """A step's length if nothing overlaps."""
        return self.load_s + self.forward_s + self.backward_s


LOOP_TIMINGS = (
    LoopTiming("Loading, then kernels", load_s=0.008, forward_s=0.006, backward_s=0.012, waits_for_loss=True),
    LoopTiming("Loading beside kernels", load_s=0.008, forward_s=0.006, backward_s=0.012, waits_for_loss=False),
    LoopTiming("Starved by loading", load_s=0.040, forward_s=0.003, backward_s=0.006, waits_for_loss=True),
)


class KnownLoop(torch.nn.Module, Dataset[torch.Tensor]):
    """A data set and a model in one, which keeps count of the time that it really spends."""

    def __init__(
        self, timing: LoopTiming, device: str, steps: int, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        super().__init__()
        self.timing = timing
        self.steps = steps
        self.weight = torch.nn.Parameter(torch.ones(4, device=device))
        self.weight.register_hook(lambda _gradient: self._compute("backward", timing.backward_s))
        self._clock = clock
        self._spent_s = {"data": 0.0, "forward": 0.0, "backward": 0.0}
        self._gpu_cycles_per_s = _calibrate_gpu_sleep() if device == "cuda" else None
        self._row = torch.ones(1, 4, device=device)

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, index: int) -> torch.Tensor:
        self._spin(self.timing.load_s)
        return self._row

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        product = batch * self.weight
        self._compute("forward", self.timing.forward_s)
        return product.sum()

    def fit(self, after_step: Callable[[], None] | None = None) -> None:
        """Run all the steps."""
        asked_at = self._clock()
        for batch in DataLoader(self, batch_size=None):
            self._spent_s["data"] += self._clock() - asked_at
            loss = self(batch)
            loss.backward()
            if self.timing.waits_for_loss:
                loss.item()
            if after_step:
                after_step()
            asked_at = self._clock()

    def true_shares(self, wall_s: float) -> dict[str, float]:
        """Return each phase's share of a `fit` that took `wall_s` and, on a GPU, the utilization."""
        shares = {phase: seconds / wall_s for phase, seconds in self._spent_s.items()}
        if self._gpu_cycles_per_s is None:
            return shares
        utilization = shares["forward"] + shares["backward"]
        if not self.timing.waits_for_loss:
            shares["data"] = 1 - utilization  # loading costs only the time in which no kernel hides it
        shares[UTILIZATION] = utilization
        return shares

    def _compute(self, phase: str, seconds: float) -> None:
        if self._gpu_cycles_per_s is None:
            self._spent_s[phase] += self._spin(seconds)
        else:
            torch.cuda._sleep(int(seconds * self._gpu_cycles_per_s))
            self._spent_s[phase] += seconds

    def _spin(self, seconds: float) -> float:
        """Keep the CPU busy for at least `seconds`, and return how long that took."""
        started_at = self._clock()
        spent_s = 0.0
        while spent_s < seconds:
            spent_s = self._clock() - started_at
        return spent_s


def _calibrate_gpu_sleep() -> float:
    """Return how many cycles a second `torch.cuda._sleep` counts."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    rates = []
    for _ in range(_CALIBRATION_WARM_UP_ROUNDS + _CALIBRATION_ROUNDS):
        start.record()
        torch.cuda._sleep(_CALIBRATION_CYCLES)
        end.record()
        end.synchronize()
        elapsed_s = start.elapsed_time(end) / _MS_PER_S
        rates.append(_CALIBRATION_CYCLES / elapsed_s)
    return float(statistics.median(rates[_CALIBRATION_WARM_UP_ROUNDS:]))
