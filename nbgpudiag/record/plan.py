"""How long a training loop is meant to go on, and when it will therefore end."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    """The length of the loop, as its own bounds give it. Either `passes` or `steps` is set, or neither."""

    passes: int | None = None  # over the main loader
    steps: int | None = None  # of training
    epoch_steps: int | None = None  # where an epoch is a loop that reads no DataLoader
    may_stop_early: bool = False  # it has a `break`, or a framework's early stopping


@dataclass(frozen=True)
class Forecast:
    """The time of an epoch and of the whole run, with evaluation and checkpoints. What is unknown is None."""

    epoch_s: float | None = None
    total_s: float | None = None  # from the cell's start
    low_s: float | None = None  # these two bound `total_s`
    high_s: float | None = None
    fits_job: bool | None = None  # it ends within the Slurm job; for a run that was cut short, if started again now
    needed_speedup: float | None = None  # for it to fit the job, if it does not
    energy_j: float | None = None  # that the GPUs in use have drawn so far, for all of their processes
    total_energy_j: float | None = None
    may_stop_early: bool = False
    has_seen_epoch_end: bool = False  # if not, evaluation and checkpoints may still be missing
