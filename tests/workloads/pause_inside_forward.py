# forward waits for a simulator between two layers, straight after an operator on the GPU.
# %% expect
dict(finding="host-code", line="simulate(", steps=150, by_hand=("simulate(0.01)", "pass"))
# %% setup
from time import sleep as simulate

import torch
from torch import nn


class Coupled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(1024, 1024), nn.Linear(1024, 1)

    def forward(self, x):
        hidden = self.first(x) + x
        simulate(0.01)
        return self.second(hidden)


x = torch.randn(1024, 1024, device=DEVICE)
model = Coupled().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for _ in range(150):
    optimizer.zero_grad()
    model(x).mean().backward()
    optimizer.step()
