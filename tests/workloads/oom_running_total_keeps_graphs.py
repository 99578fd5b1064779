# A running total of a metric keeps every step's graph, inside a function.
# %% expect
dict(
    finding="out-of-memory",
    raises="OutOfMemoryError",
    cause="growth",
    says="`total_error`",
    line="total_error +=",
    env={"SIMGPU_MEMORY_MB": "2048"},
    no_gain="the fix lets it finish",
)
# %% setup
import torch
from torch import nn


def train(steps):
    x = torch.randn(16384, 256, device=DEVICE)
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    total_error = 0.0
    for _ in range(steps):
        restored = model(x)
        optimizer.zero_grad()
        nn.functional.mse_loss(restored, x).backward()
        optimizer.step()
        total_error += (restored - x).abs().mean()


# %% train
train(1000)
