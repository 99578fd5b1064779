# Cross-validation makes a new model for each fold, but one list keeps every step's output on the GPU.
# %% expect
dict(
    finding="memory-growth",
    line="outputs.append",
    steps=200,
    env={"SIMGPU_MEMORY_MB": "8192"},
    no_gain="the fix stops the growth",
)
# %% setup
import torch
from torch import nn

x = torch.randn(2048, 2048, device=DEVICE)
outputs = []
# %% train
for _ in range(4):
    model = nn.Sequential(nn.Linear(2048, 2048, device=DEVICE), nn.Linear(2048, 2048, device=DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(50):
        output = model(x)
        optimizer.zero_grad()
        output.mean().backward()
        optimizer.step()
        outputs.append(output.detach())
