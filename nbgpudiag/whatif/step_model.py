"""A model of one training step: the host's work, the GPU's and the making of batches, and how far they overlap."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nbgpudiag.diagnose.worker_gain import WORKER_START_S
from nbgpudiag.record.model import Record

# Round figures for a current server. They matter only where the record cannot say.
CORE_FLOPS = 3e10  # what one core sustains in float32 matrix products
FLOPS_PER_PARAMETER = 6  # for one sample: two in the forward pass and four in the backward pass
# Processes that fill all cores share their caches, and take turns imperfectly. Measured with six kinds of computing
# loaders on two cores, where it was from 0.85 to 1.
CORE_EFFICIENCY = 0.9
# Other work, or a sleep, empties the core's caches gradually. Refilling them takes at most this share of that time.
COOLING_SHARE = 1 / 4


@dataclass(frozen=True)
class StepModel:
    """The seconds of one step by who spends them, and the settings that decide how they overlap.

    A record does not tell everything, such as whether a line's cost grows with the batch. So each change is modelled
    twice: in the `best_case`, every such doubt is settled in its favour.
    """

    launching_s: float  # the host, in the model and the optimizer
    host_s: float  # the host, between steps
    kernels_s: float  # on the GPU; with no GPU, the arithmetic
    copying_s: float
    making_s: float  # one batch, on a core
    waiting_s: float = 0.0  # one batch, for storage
    updating_s: float = 0.0  # of `kernels_s`, the optimizer's
    pinning_s: float = 0.0
    sending_s: float = 0.0  # one batch from a worker, if there are any
    receiving_s: float = 0.0  # the same, for the loop
    cold_s: float = 0.0  # the host's extra time after a long fetch, which leaves its caches cold
    samples: float = 1.0
    batch_bytes: float = 0.0
    workers: int = 0
    persistent: bool = False
    blocking: bool = True  # the host waits for the GPU at each copy
    overlap: float = 1.0  # of the GPU's backlog after a step, the share that the host does not sit out in a sync
    autocast: bool = False
    on_gpu: bool = True
    cores: float = 1.0
    running_share: float = 1.0  # of the host's seconds, those on a core rather than queued for one
    crowded: bool = False  # other jobs use the cores, and may leave none for workers
    epoch_steps: float = math.inf
    worker_start_s: float = WORKER_START_S
    abandoned_share: float = 0.0  # of the epochs, those left early: workers first finish a batch that nobody reads
    best_case: bool = True

    def seconds(self) -> float:
        """Return the step's duration at steady state, with its share of starting an epoch."""
        if not self.workers:
            return self._loop_s(self.making_s + self.waiting_s + self.pinning_s)
        slowest_s = max(self._limit_of_loop_s(), self._limit_of_workers_s(), self._limit_of_cores_s())
        epoch_start_s = self.abandoned_share * self._worker_batch_s
        if not self.persistent:
            epoch_start_s += self.worker_start_s * self.workers
        return slowest_s + epoch_start_s / self.epoch_steps

    @property
    def _worker_batch_s(self) -> float:
        return self.making_s + self.waiting_s + self.sending_s

    def _limit_of_loop_s(self) -> float:
        """Workers do not run ahead into the next epoch, so the loop waits while its first batch is made."""
        usual_s = self._loop_s(self.receiving_s)
        first_s = self._loop_s(self.receiving_s + self._worker_batch_s)
        return usual_s + (first_s - usual_s) / self.epoch_steps

    def _limit_of_workers_s(self) -> float:
        """One thread pins the batches of all workers."""
        return max(self._worker_batch_s / min(self.workers, self.epoch_steps), self.pinning_s)

    def _limit_of_cores_s(self) -> float:
        loop_s = self.launching_s + self.host_s + self.cold_s + self.receiving_s + self.pinning_s
        if not self.on_gpu:  # the arithmetic takes every core
            loop_s += self.kernels_s * self.cores
        cores = min(1.0, self.cores) if self.crowded and not self.best_case else self.cores
        working_cores = max(min(1.0, cores), CORE_EFFICIENCY * cores)
        return (self.running_share * loop_s + self.making_s + self.sending_s) / working_cores

    def _loop_s(self, fetching_s: float) -> float:
        """Return the step's duration if getting its batch takes the loop this long."""
        between_s = self.host_s + fetching_s + min(self.cold_s, COOLING_SHARE * fetching_s)
        if not self.on_gpu:
            return self.launching_s + self.kernels_s + between_s
        # After a blocking copy the GPU starts from nothing. Any other copy joins its queue.
        held_s = self.copying_s if self.blocking else 0.0
        queued_s = self.kernels_s + self.copying_s - held_s
        backlog_s = max(0.0, queued_s - self.launching_s)
        exposed_s = max(0.0, between_s - self.overlap * backlog_s)
        return held_s + self.launching_s + backlog_s + exposed_s


def cpu_arithmetic_s(record: Record, samples: float) -> float:
    """Estimate a step's arithmetic on the CPU from the parameters. Convolutions and attention need more."""
    flops = FLOPS_PER_PARAMETER * (record.model.parameters or 0) * samples
    return flops / (CORE_FLOPS * (record.machine.cores or 1))
