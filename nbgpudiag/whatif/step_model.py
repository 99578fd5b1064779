"""A model of one training step, from which a change's gain is predicted with the record alone.

A step is three things that overlap as far as the loop lets them: the host's work, the GPU's, and the making of
batches. The same model is applied with and without the change, and only their ratio is reported.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.supply import supply
from nbgpudiag.record.main_loader import main_loader
from nbgpudiag.record.model import COMPUTE_PHASES, Loader, Record
from nbgpudiag.record.totals import Totals, steady

# Round figures for a current server. They matter only where the record cannot say.
HAND_OVER_S = 6e-4  # the messages that pass a batch from a worker
SHARED_BYTES_PER_S = 1.5e9  # filling fresh shared memory
RECEIVER_SHARE = 1 / 3  # of a hand-over, the part that falls on the loop
WORKER_START_S = 0.04  # forking a kernel that has PyTorch loaded, and ending the fork
CORE_FLOPS = 3e10  # what one core sustains in float32 matrix products
FLOPS_PER_PARAMETER = 6  # for one sample: two in the forward pass and four in the backward pass
TYPICAL_LAUNCHING_S = 2e-3  # Python's part of a small model's step
HIDDEN_LAUNCHING_SHARE = 1 / 4  # at most this much of a GPU-bound step is assumed to be launching
MOST_ARITHMETIC_SHARE = 0.9  # on the CPU, some of the model's time is always Python's


@dataclass(frozen=True)
class StepModel:
    """The seconds of one step by who spends them, and the settings that decide how they overlap."""

    launching_s: float  # the host, in the model and the optimizer, whatever the batch size
    host_s: float  # the host, elsewhere
    kernels_s: float  # on the GPU; with no GPU, the arithmetic
    copying_s: float
    making_s: float  # one batch, on a core
    waiting_s: float = 0.0  # one batch, for storage
    pinning_s: float = 0.0
    receiving_s: float = 0.0  # one batch from a worker, where that was seen to be the limit
    samples: float = 1.0
    files: float = 1.0  # opened for one batch
    batch_bytes: float = 0.0
    workers: int = 0
    persistent: bool = False
    blocking: bool = True  # the host waits for the GPU in every step
    autocast: bool = False
    on_gpu: bool = True
    cores: float = 1.0
    epoch_steps: float = math.inf
    worker_start_s: float = WORKER_START_S

    def seconds(self) -> float:
        """Return the step's duration at steady state, with its share of restarting the workers."""
        if not self.workers:
            return self._loop_s(self.making_s + self.waiting_s + self.pinning_s)
        hand_over_s = HAND_OVER_S + self.batch_bytes / SHARED_BYTES_PER_S
        fetching_s = max(self.receiving_s, hand_over_s * RECEIVER_SHARE)
        making_s = self.making_s + hand_over_s
        limit_of_workers_s = (making_s + self.waiting_s) / self.workers
        limit_of_cores_s = (making_s + self.pinning_s + self._loop_cpu_s(fetching_s)) / self.cores
        slowest_s = max(self._loop_s(fetching_s), limit_of_workers_s, limit_of_cores_s)
        if self.persistent:
            return slowest_s
        return slowest_s + self.worker_start_s * self.workers / self.epoch_steps

    def _loop_s(self, fetching_s: float) -> float:
        """Return the step's duration if getting its batch takes the loop this long."""
        host_s = self.launching_s + self.host_s + fetching_s
        if not self.on_gpu:
            return host_s + self.kernels_s
        if self.blocking:
            # After a blocking copy the GPU starts from nothing, but it works on while the next batch is fetched.
            return self.copying_s + max(host_s, self.kernels_s)
        return max(host_s, self.copying_s + self.kernels_s)

    def _loop_cpu_s(self, fetching_s: float) -> float:
        """Return the CPU time of the loop's own process. With no GPU, the arithmetic takes every core."""
        host_s = self.launching_s + self.host_s + fetching_s
        return host_s if self.on_gpu else host_s + self.kernels_s * self.cores


def measured(record: Record) -> StepModel | None:
    """Fit the model to the run's steady loop. Returns None if it had none."""
    loop = steady(record)
    if not loop.steps or not loop.seconds:
        return None
    phase_s = {name: seconds / loop.steps for name, seconds in loop.phases.items()}
    samples = loop.samples / loop.steps or 1.0
    launching_s, kernels_s = _split_computing(record, loop, samples)
    step = StepModel(
        launching_s=launching_s,
        host_s=phase_s["other"] + phase_s["sync"],
        kernels_s=kernels_s,
        copying_s=phase_s["transfer"],
        making_s=phase_s["data"],
        samples=samples,
        files=(record.storage and record.storage.files_per_batch) or samples,
        autocast=record.model.autocast,
        on_gpu=record.on_gpu,
        cores=record.machine.cores or 1.0,
    )
    if loader := main_loader(record):
        return _with_loader(step, loader, phase_s["data"])
    # With no DataLoader, the loop's own reads are among its other lines.
    source = supply(Context(record))
    waiting_s = min(step.host_s, source.share * (source.waiting or 0.0) * loop.seconds / loop.steps)
    return replace(step, host_s=step.host_s - waiting_s, waiting_s=waiting_s)


def _split_computing(record: Record, loop: Totals, samples: float) -> tuple[float, float]:
    """Return a step's seconds of launching and of kernels. On a GPU they overlap."""
    computing_s = sum(loop.phases[name] for name in COMPUTE_PHASES) / loop.steps
    if not record.on_gpu:
        arithmetic_s = max(cpu_arithmetic_s(record, samples), computing_s - TYPICAL_LAUNCHING_S)
        kernels_s = min(MOST_ARITHMETIC_SHARE * computing_s, arithmetic_s)
        return computing_s - kernels_s, kernels_s
    kernels_s = min(computing_s, Context(record).busy * loop.seconds / loop.steps)
    queued_s = sum(loop.busy[name] for name in COMPUTE_PHASES) / loop.steps
    if queued_s < computing_s / 2:  # the GPU mostly waits, so the host sets the pace
        return computing_s, kernels_s
    hidden_s = min(computing_s * HIDDEN_LAUNCHING_SHARE, TYPICAL_LAUNCHING_S)
    return max(computing_s - queued_s, hidden_s), kernels_s


def _with_loader(step: StepModel, loader: Loader, data_s: float) -> StepModel:
    """Add what is known of the DataLoader, for which a step waited `data_s`."""
    workers = loader.num_workers
    step = replace(step, workers=workers, persistent=loader.persistent_workers, batch_bytes=loader.batch_bytes or 0)
    steady_wait_s = data_s
    if loader.passes > 1 and loader.batches:
        steady_wait_s -= loader.restart_s / loader.batches
        step = replace(step, epoch_steps=loader.batches / loader.passes)
        if workers and loader.restart_s:
            step = replace(step, worker_start_s=loader.restart_s / (loader.passes - 1) / workers)
    in_parallel = max(1, min(workers, step.cores))
    making_s, waiting_s = _batch_cost(loader, data_s) or (max(0.0, steady_wait_s) * in_parallel, 0.0)
    step = replace(step, making_s=making_s, waiting_s=waiting_s)
    # If the workers' own work explains under half of the wait, the limit is passing their batches on.
    if workers and (making_s + waiting_s) / min(workers, step.cores) < steady_wait_s / 2:
        return replace(step, receiving_s=steady_wait_s)
    return step


def _batch_cost(loader: Loader, data_s: float) -> tuple[float, float] | None:
    """Return one batch's seconds on a core and waiting for storage, or None if they were not measured."""
    effort = loader.effort
    if not effort or not effort.batches or not effort.seconds:
        return None
    waiting_share = effort.waiting_s / effort.seconds
    if not loader.num_workers:
        batch_s = max(data_s, loader.wait_s / max(1, loader.batches))
        return batch_s * (1 - waiting_share), batch_s * waiting_share
    batch_s = effort.seconds / effort.batches
    making_s = min(batch_s * (1 - waiting_share), effort.cpu_s / effort.batches)
    return making_s, batch_s * waiting_share


def cpu_arithmetic_s(record: Record, samples: float) -> float:
    """Estimate a step's arithmetic on the CPU from the parameters. Convolutions and attention need more."""
    flops = FLOPS_PER_PARAMETER * (record.model.parameters or 0) * samples
    return flops / (CORE_FLOPS * (record.machine.cores or 1))


def speed_up(record: Record, before: StepModel, after: StepModel) -> float | None:
    """Return the ratio of samples per second, where `before` is `measured(record)`. None if a step takes no time."""
    loop = steady(record)
    # Time that the model does not explain stays; where it explains too much, it does so on both sides.
    unexplained_s = 0.0
    if not before.workers:
        unexplained_s = max(0.0, loop.seconds / loop.steps - before.seconds())
    before_s = before.seconds() + unexplained_s
    after_s = after.seconds() + unexplained_s
    if not before_s or not after_s:
        return None
    return after.samples / before.samples * before_s / after_s
