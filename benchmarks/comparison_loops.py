"""The loops of benchmarks/comparisons.py. Each wastes `WASTE` of its time on top."""

from typing import NamedTuple

GAIN = 0.15
LONGER = "--seconds 8"  # for a loop that the CPU limits: a shared host's speed swings for seconds at a time


class Loop(NamedTuple):
    setup: str
    train: str
    options: str = "--seconds 2"  # of the magic; a loop without a limit runs to its end


SETUP = """
import time
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

torch.set_num_threads(1)
now = time.perf_counter

def waste(began):
    if WASTE:
        until = now() + WASTE * (now() - began)
        while now() < until:
            pass

def prepare(network, device):
    global model, optimizer, place
    model, place = network.to(device), device
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

def step(x):
    loss = model(x.to(place)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()

class Widen(nn.Module):
    def forward(self, x):
        return x.repeat(128, 32)

def large():
    return nn.Sequential(Widen(), *[nn.Linear(2048, 2048) for _ in range(2)])

class Spectra(Dataset):
    def __init__(self, wasteful):
        self.wasteful = wasteful
    def __len__(self):
        return 100_000
    def __getitem__(self, index):
        began = now()
        row = np.abs(np.fft.rfft(np.sin(np.arange(16_384) * (index % 100))))[:64]  # large sines are slower
        if self.wasteful:
            waste(began)
        return (torch.tensor(row / 1e4, dtype=torch.float32),)

def rows(batches, batch_size, *shape):
    return DataLoader(TensorDataset(torch.randn(batches * batch_size, *shape)), batch_size, shuffle=True)
"""
EVERY_STEP = """began = now()
while True:
    for (x,) in loader:
        step(x)
        waste(began)
        began = now()
"""
EVERY_EPOCH = """for epoch in range(5):
    began = now()
    for (x,) in loader:
        step(x)
"""
EVALUATE = """    until = now() + WASTE * (now() - began)
    with torch.no_grad():
        while now() < until:
            model(x.to(place)).mean().item()
"""
SMALL = "nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))"
CONVOLUTIONS = "nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3))"
ON_CARD = "prepare(large(), DEVICE); loader = rows(20, 32, 64)"

LOOPS = {
    "gpu_bound": Loop(ON_CARD, EVERY_STEP),
    "launch_bound": Loop(f"prepare({SMALL}, DEVICE); loader = rows(500, 8, 64)", EVERY_STEP, LONGER),
    "cpu_bound": Loop(f"prepare({CONVOLUTIONS}, 'cpu'); loader = rows(50, 16, 3, 32, 32)", EVERY_STEP, LONGER),
    "loading": Loop(f"prepare({SMALL}, DEVICE); loader = DataLoader(Spectra(False), 32)", EVERY_STEP, LONGER),
    "worker": Loop(
        f"prepare({SMALL}, DEVICE); loader = DataLoader(Spectra(True), 32, num_workers=1)",
        "for (x,) in loader:\n    step(x)\n",
        LONGER,
    ),
    "waiting": Loop(
        f"prepare({SMALL}, 'cpu'); loader = rows(50, 8, 64); delays = np.random.default_rng()",
        EVERY_STEP.replace("step(x)", "time.sleep(delays.uniform(0.005, 0.015)); step(x)"),
    ),
    "evaluation": Loop(ON_CARD, EVERY_EPOCH + EVALUATE, options=""),
    "checkpoints": Loop(ON_CARD, EVERY_EPOCH + "    waste(began)\n", options=""),
}
