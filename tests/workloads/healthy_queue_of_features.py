# A queue of features grows on the GPU for the whole run, but it has a bound that fits.
# %% expect
dict(finding="gpu-bound", never=("memory-growth", "memory-limit"), steps=200)
# %% setup
from collections import deque

import torch
from torch import nn

queue = deque(maxlen=1000)
model = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(2048, 2048, device=DEVICE)
# %% train
for _ in range(200):
    output = model(x)
    optimizer.zero_grad()
    output.mean().backward()
    optimizer.step()
    queue.append(output[:128].detach().clone())
