# The weights alone exceed the card, so the cell fails before any step.
# %% expect
dict(
    finding="out-of-memory",
    raises="OutOfMemoryError",
    cause="too-large",
    says="the model is too large",
    line="model.to(DEVICE)",
    env={"SIMGPU_MEMORY_MB": "2048"},
    no_gain="the fix lets it finish",
)
# %% setup
import torch
from torch import nn

model = nn.Sequential(*[nn.Linear(8192, 8192, device="meta") for _ in range(10)]).to_empty(device="cpu")
# %% train
model.to(DEVICE)
model(torch.zeros(1, 8192, device=DEVICE)).sum().backward()
