# Each trial of a sweep starts fast, and slows down as np.append copies all of its earlier predictions.
# %% expect
dict(
    finding="slowdown",
    line="np.append",
    steps=1200,
    by_hand=("seen = np.append(seen, scores.detach().cpu().numpy())", "seen = scores.detach().cpu().numpy()"),
)
# %% setup
import numpy as np
import torch
from torch import nn

x = torch.randn(64, 128, device=DEVICE)
# %% train
for width in (128, 256, 512):
    model = nn.Sequential(nn.Linear(128, width), nn.ReLU(), nn.Linear(width, 256)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    seen = np.empty(0)
    for _ in range(400):
        scores = model(x)
        optimizer.zero_grad()
        scores.mean().backward()
        optimizer.step()
        seen = np.append(seen, scores.detach().cpu().numpy())
