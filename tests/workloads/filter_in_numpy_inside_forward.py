# The model takes its input back to the CPU for a NumPy filter, under an alias that hides the library.
# %% expect
dict(finding="host-code", line="smooth(", steps=100, by_hand=("smooth(signal, self.window, 2)", "signal"))
# %% setup
import numpy as np
import torch
from numpy import correlate as smooth
from torch import nn


class Filtered(nn.Module):
    def __init__(self):
        super().__init__()
        self.window = np.ones(600, np.float32)
        self.net = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1))

    def forward(self, x):
        signal = x.cpu().numpy().ravel()
        smoothed = smooth(signal, self.window, 2)
        return self.net(torch.from_numpy(smoothed[: x.numel()]).to(x.device).view_as(x))


x = torch.randn(256, 1024, device=DEVICE)
model = Filtered().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for _ in range(100):
    optimizer.zero_grad()
    model(x).mean().backward()
    optimizer.step()
