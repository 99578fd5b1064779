# Memory rises at every step, but only because each batch is longer than the last: nothing is kept.
# %% expect
dict(
    finding="out-of-memory",
    raises="OutOfMemoryError",
    cause="too-large",
    env={"SIMGPU_MEMORY_MB": "2048"},
    no_gain="the fix lets it finish",
)
# %% setup
import torch
from torch import nn

model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16384)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for length in range(32, 4096, 64):
    torch.cuda.empty_cache()
    logits = model(torch.zeros(16, length, 32, device=DEVICE))
    logits.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
