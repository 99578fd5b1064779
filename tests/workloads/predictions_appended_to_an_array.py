# np.append copies all earlier predictions at every step, so each step is slower than the last.
# %% expect
dict(
    finding="slowdown",
    line="np.append",
    steps=700,
    by_hand=("seen = np.append(seen, scores.detach().cpu().numpy())", "seen = scores.detach().cpu().numpy()"),
)
# %% setup
import numpy as np
import torch
from torch import nn

loader = torch.utils.data.DataLoader(torch.randn(700 * 32, 128), batch_size=32)
model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256)).to(DEVICE)
optimizer = torch.optim.Adam(model.parameters())
seen = np.empty(0)
# %% train
for x in loader:
    scores = model(x.to(DEVICE))
    optimizer.zero_grad()
    scores.mean().backward()
    optimizer.step()
    seen = np.append(seen, scores.detach().cpu().numpy())
