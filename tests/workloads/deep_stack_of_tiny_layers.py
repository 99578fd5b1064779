# Forty tiny layers in an ordinary loop. Each has weights of its own, so the loop is not to blame.
# %% expect
dict(finding="launch-bound", never="python-loop", steps=200, by_hand=("split(8)", "split(64)"))
# %% setup
import torch
from torch import nn


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(40))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).relu()
        return x


rows = torch.randn(1600, 64, device=DEVICE)
model = Stack().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for x in rows.split(8):
    optimizer.zero_grad()
    model(x).mean().backward()
    optimizer.step()
