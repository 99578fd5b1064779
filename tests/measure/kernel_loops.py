"""Training loops whose kernels take a set time, for test_known_timing.py and benchmarks/accuracy.py."""

import time
from functools import cache
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader

import nbgpudiag
from tests import simulator

FORWARD_S = 0.006
BACKWARD_S = 0.012
KERNELS_S = FORWARD_S + BACKWARD_S
LOADING_S = 0.008
CALIBRATION_CYCLES = 50_000_000
# The simulator's variables for each card.
ODD_CARDS = {
    "hot": {"SIMGPU_NVML": "hot"},
    "at its power cap": {"SIMGPU_NVML": "power-cap"},
    "lowered power limit": {"SIMGPU_NVML": "power-lowered"},
    "container": {"SIMGPU_NVML": "host-pids"},
    "busy neighbour": {"SIMGPU_NEIGHBOUR_PERCENT": "50"},
    "idle neighbour": {"SIMGPU_NEIGHBOUR_PERCENT": "0.1"},
    "busy neighbour in a container": {"SIMGPU_NEIGHBOUR_PERCENT": "50", "SIMGPU_NVML": "host-pids"},
    "idle neighbour in a container": {"SIMGPU_NEIGHBOUR_PERCENT": "0.1", "SIMGPU_NVML": "host-pids"},
}


def time_calibration_kernel():
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(CALIBRATION_CYCLES)  # so that the card is at full speed, and has a backlog
    start.record()
    torch.cuda._sleep(CALIBRATION_CYCLES)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


@cache
def cycles_per_s():
    if simulator.present():
        return 1e9
    # A late host can only lengthen a timing, so the shortest is the truest.
    return CALIBRATION_CYCLES / min(time_calibration_kernel() for _ in range(5))


def launch_kernel(seconds):
    torch.cuda._sleep(int(seconds * cycles_per_s()))


class Work(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        launch_kernel(FORWARD_S)
        return x.sum()

    @staticmethod
    def backward(_, gradient):
        launch_kernel(BACKWARD_S)
        return gradient.expand(1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1, device="cuda"))

    def forward(self, _):
        return Work.apply(self.weight)


class SlowRows:
    def __init__(self, count, seconds):
        self.count = count
        self.seconds = seconds

    def __len__(self):
        return self.count

    def __getitem__(self, _):
        time.sleep(self.seconds)
        return "row"


class Trained(NamedTuple):
    run: nbgpudiag.Run
    fetching_s: float  # by the loop's own clock; it includes the DataLoader's work


def train(*, item, steps, loading_s=0.0, after=lambda number: None):
    """Profile a loop. With `item`, each step waits for its kernels. `after` is called with each step's number."""
    model = Model()
    model(None).backward()
    torch.cuda.synchronize()
    fetching_s = 0.0
    with nbgpudiag.profile() as session:
        asked_at = time.perf_counter()
        for number, batch in enumerate(DataLoader(SlowRows(steps, loading_s))):
            fetching_s += time.perf_counter() - asked_at
            loss = model(batch)
            loss.backward()
            if item:
                loss.item()
            after(number)
            asked_at = time.perf_counter()
    return Trained(session.run, fetching_s)


def pause_at(step):
    """An `after` for `train` that stops the loop once."""

    def pause(number):
        if number == step:
            time.sleep(0.8)

    return pause
