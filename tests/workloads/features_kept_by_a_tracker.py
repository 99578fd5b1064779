# An object of the user's keeps a few rows of every step's output on the GPU.
# %% expect
dict(
    finding="memory-growth", line="self.rows.append", says="tracker.rows", steps=200, no_gain="the fix stops the growth"
)
# %% setup
import torch
from torch import nn


class Tracker:
    def __init__(self):
        self.rows = []

    def update(self, output):
        self.rows.append(output[:64].detach().clone())


tracker = Tracker()
model = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(2048, 2048, device=DEVICE)
# %% train
for _ in range(200):
    output = model(x)
    optimizer.zero_grad()
    output.mean().backward()
    optimizer.step()
    tracker.update(output)
