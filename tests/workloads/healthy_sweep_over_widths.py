# Each model is wider than the last, so steps get slower and memory rises. No model is kept.
# %% expect
dict(finding="gpu-bound", never=("slowdown", "memory-growth"), steps=240, samples=240 * 4096)
# %% setup
import torch
from torch import nn

x = torch.randn(4096, 256, device=DEVICE)
# %% train
for width in (1024, 1536, 2048, 2560):
    layers = [nn.Linear(256, width, device=DEVICE), nn.Linear(width, width, device=DEVICE)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(60):
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
