"""A workload's samples per second at steady state, timed for about a second and without nbgpudiag."""

import sys
import time
from functools import partial
from typing import Any, NamedTuple

from tests.workloads import check

TIMED_S = 1.25
LEAST_STEPS = 12
WARM_UP_SHARE = 0.2  # of the steps; it also uses up the batches that workers made during the first step
LEAST_EPOCHS = 3  # with this many, whole epochs are timed, so that their ends count neither too much nor too little


class EnoughSteps(BaseException):
    """Ends the cell."""


class Step(NamedTuple):
    host_s: float
    event: Any  # on a GPU, since the host may be many steps ahead
    samples: int
    epoch: int


class Stopwatch:
    """Notes each update of the weights, or each batch of a cell that makes none."""

    def __init__(self, training, variables, most_steps, times_all):
        self.times_all = times_all  # every step after the first, since recompiles come early and then stop
        self.most_steps = most_steps
        self.training = training
        self.variables = variables
        self.steps = []
        self.batch_size = None  # of the last batch from a DataLoader
        self.epoch = 0

    def install(self):
        from torch.optim.optimizer import register_optimizer_step_post_hook
        from torch.utils.data.dataloader import _BaseDataLoaderIter

        def fetch(iterator, original=_BaseDataLoaderIter.__next__):
            batch = original(iterator)
            self.batch_size = getattr(iterator._index_sampler, "batch_size", 1)
            if iterator._num_yielded == 1:
                self.epoch += 1
            if not self.training:
                self.note_step()
            return batch

        _BaseDataLoaderIter.__next__ = fetch
        register_optimizer_step_post_hook(lambda *_: self.note_step())
        dynamo = sys.modules.get("torch._dynamo")
        if dynamo and not self.times_all:
            dynamo.on_compile_end(lambda *_: self.steps.clear())  # compiling is no part of the steady state

    def note_step(self):
        import torch

        event = None
        if torch.cuda.is_initialized():
            event = torch.cuda.Event(enable_timing=True)
            event.record()
        samples = self.batch_size or self.variables.get("batch_size", 1)
        self.steps.append(Step(time.perf_counter(), event, samples, self.epoch))
        is_long = len(self.steps) >= LEAST_STEPS and self.steps[-1].host_s - self.steps[0].host_s > TIMED_S
        if (is_long and not self.times_all) or len(self.steps) == self.most_steps:
            raise EnoughSteps

    def samples_per_s(self):
        steps = self.steps if self.times_all else self.steady_steps()
        first, *others = steps
        last = others[-1]
        seconds = last.host_s - first.host_s
        if first.event:
            last.event.synchronize()
            seconds = first.event.elapsed_time(last.event) / 1e3
        return sum(step.samples for step in others) / seconds

    def steady_steps(self):
        steps = self.steps
        epoch_starts = [number for number in range(1, len(steps)) if steps[number].epoch != steps[number - 1].epoch]
        if len(epoch_starts) >= LEAST_EPOCHS:
            return steps[epoch_starts[0] : epoch_starts[-1] + 1]
        return steps[int(WARM_UP_SHARE * len(steps)) :]


def steady_speed(text, most_steps=None):
    """Run the workload in a new process. Without a DataLoader, a step counts as its `batch_size`, or one sample."""
    return check.in_new_process(text, task=partial(_time_cell, most_steps=most_steps))


def _time_cell(text, local, slow, most_steps):
    expect, _, train = check.read_cells(text)
    shell = check.set_up(text, local, slow)
    shell.showtraceback = lambda *_, **__: None  # formatting a traceback takes longer than the timing
    recompiles = "recompiling" in check.accepted(expect["finding"])
    stopwatch = Stopwatch(expect.get("steps") != 0, shell.user_ns, most_steps, times_all=recompiles)
    stopwatch.install()
    result = shell.run_cell(train)
    if not isinstance(result.error_in_exec, EnoughSteps):
        result.raise_error()
    return stopwatch.samples_per_s()
