# A neighbour leaves no room for the model, NVML is missing, and the user's code wraps the error in its own.
# %% expect
dict(
    finding="out-of-memory",
    raises="RuntimeError",
    cause="other-process",
    says="outside PyTorch",
    line="nn.Linear(16384",
    env={"SIMGPU_MEMORY_MB": "2048", "SIMGPU_NVML": "missing"},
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


def build():
    try:
        return nn.Linear(16384, 16384, device=DEVICE)
    except Exception:
        raise RuntimeError("The model could not be built") from None


# %% train
model = build()
