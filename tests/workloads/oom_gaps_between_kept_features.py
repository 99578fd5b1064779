# Every other cached feature map is dropped. The gaps add up to far more than the next batch needs, but are too small.
# %% expect
dict(
    finding="out-of-memory",
    raises="OutOfMemoryError",
    cause="fragmentation",
    env={"SIMGPU_MEMORY_MB": "2048"},
    no_gain="the fix lets it finish",
)
# %% setup
import torch
from torch import nn

model = nn.Linear(64, 16384).to(DEVICE)
torch.empty(1900 * 2**18, device=DEVICE)  # a large table passes through, and its block is then cut up
features = [torch.empty(50 * 2**18, device=DEVICE) for _ in range(36)][::2]
# %% train
with torch.no_grad():
    for length in range(500, 8000, 500):
        model(torch.zeros(length, 64, device=DEVICE)).mean() + features[0].mean()
