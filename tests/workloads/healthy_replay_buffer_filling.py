# A replay buffer's pages become resident as it fills, which looks like a leak. The whole of it fits.
# %% expect
dict(finding="gpu-bound", never=("memory-growth", "memory-limit"), steps=200)
# %% setup
import numpy as np
import torch
from torch import nn

replay = np.empty((1000, 2**21), dtype=np.uint8)
model = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(2048, 2048, device=DEVICE)
# %% train
for step in range(200):
    output = model(x)
    optimizer.zero_grad()
    output.mean().backward()
    optimizer.step()
    replay[step] = 1
