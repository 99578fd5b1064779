# An activation of many elementwise operators, which torch.compile fuses. With no GPU, so that Inductor's kernels run.
# %% expect
dict(
    finding="cpu-bound",
    steps=150,
    env={"SIMGPU_COUNT": "0", "CORES": "1"},
    what_if={"compile": True},
    by_hand=("lr=0.001)\n", "lr=0.001)\nmodel.compile()\n"),
)
# %% setup
import torch
from torch import nn


class Polynomial(nn.Module):
    def forward(self, x):
        return x * (1 + x * (0.5 + x * (0.25 + x * 0.125))) / (1 + x * x)


loader = torch.utils.data.DataLoader(torch.randn(150 * 8, 64, 16), batch_size=8)
model = nn.Sequential(nn.Linear(16, 1024), Polynomial(), nn.Linear(1024, 16))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
# %% train
for x in loader:
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), x).backward()
    optimizer.step()
