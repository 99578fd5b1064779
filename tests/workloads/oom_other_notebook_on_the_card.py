# Another notebook's kernel holds three quarters of the card.
# %% expect
dict(
    finding="out-of-memory",
    raises="OutOfMemoryError",
    cause="other-process",
    says="another process holds 1.5 GB",
    env={"SIMGPU_MEMORY_MB": "2048"},
    no_gain="the fix lets it finish",
)
# %% setup
import multiprocessing
import time

import torch
from torch import nn


def other_notebook(ready):
    held = torch.empty(1536 * 2**20, dtype=torch.uint8, device=DEVICE)
    ready.set()
    time.sleep(120)
    return held


processes = multiprocessing.get_context("fork")
ready = processes.Event()
processes.Process(target=other_notebook, args=(ready,), daemon=True).start()
assert ready.wait(60)
model = nn.Sequential(nn.Linear(64, 32768), nn.ReLU(), nn.Linear(32768, 1)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for _ in range(20):
    model(torch.zeros(2048, 64, device=DEVICE)).mean().backward()
    optimizer.step()
