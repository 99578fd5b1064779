"""A small seeded training job, and what the process looks like around it."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, dataloader
from under_load import join_profiler_threads, repeat_until_sampled

import nbgpudiag

STEPS = 12


class Job:
    def __init__(self, device="cpu", **loading):
        torch.manual_seed(0)
        self.device = device
        self.loader = DataLoader(TensorDataset(torch.randn(STEPS * 4, 4)), batch_size=4, shuffle=True, **loading)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def train(self, halfway=lambda: None, forward=None):
        for step, (x,) in enumerate(self.loader):
            self.optimizer.zero_grad()
            (forward or self.model)(x.to(self.device)).square().mean().backward()
            self.optimizer.step()
            if step == STEPS // 2:
                halfway()
        return self

    @property
    def weights(self):
        return [parameter.tolist() for parameter in self.model.parameters()]


def profiled(action, **options):
    """What the action returned, and the run."""
    with nbgpudiag.profile(**options) as session:
        result = action()
    return result, session.run


def sleep_until_sampled():
    """Sleep until the run under way has a stack sample of the line `time.sleep(0.05)`."""

    def sleep():
        time.sleep(0.05)

    repeat_until_sampled(sleep, "time.sleep(0.05)")


def training_steps(run):
    return int(run.steps["training"].sum())


def notes(run):
    return " ".join(run.record.notes)


def process_state():
    """Everything that measuring touches and must put back."""
    join_profiler_threads()
    owners = [torch.Tensor, nn.Module, DataLoader, dataloader._BaseDataLoaderIter, torch.autograd, torch._C]
    owners += [dataloader._MultiProcessingDataLoaderIter, torch.autograd.profiler.record_function]
    state = {
        (owner.__name__, name): value for owner in owners for name, value in vars(owner).items() if callable(value)
    }
    state["descriptors"] = sorted(name for name, value in vars(torch.Tensor).items() if "nbgpudiag" in str(type(value)))
    state["hooks"] = [len(value) for name, value in vars(nn.modules.module).items() if name.endswith("_hooks")]
    state["handlers"] = [signal.getsignal(number) for number in signal.valid_signals()]
    state["threads"] = [thread.name for thread in threading.enumerate() if "nbgpudiag" in thread.name]
    state["profile"] = sys.getprofile()
    if (timers := Path(f"/proc/{os.getpid()}/timers")).exists():
        state["timers"] = timers.read_text()
    return state


def changes_since(before):
    now = process_state()
    return [name for name, value in before.items() if now.get(name) is not value and now.get(name) != value]
