# A table is filled in pure Python inside forward, ahead of heavy kernels that it cannot hide behind.
# %% expect
dict(finding="host-code", line="row[j]", steps=80, by_hand=("alignment_cost(260)", "1"))
# %% setup
import torch
from torch import nn


def alignment_cost(length):
    row = list(range(length))
    for i in range(length):
        for j in range(1, length):
            row[j] = min(row[j] + 1, row[j - 1] + 1, (i * j) % 7 + row[j])
    return row[-1]


class Aligned(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048))

    def forward(self, x):
        return self.net(x * alignment_cost(260))


x = torch.randn(2048, 2048, device=DEVICE)
model = Aligned().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for _ in range(80):
    loss = model(x).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    latest = loss.item()
