# A compiled model tests a tensor in each layer, which leaves graphs of two or three operations.
# %% expect
dict(
    finding="recompiling",
    never="launch-bound",
    line="if x.isnan().any()",
    steps=200,
    no_gain="the simulator runs no compiled kernels",
)
# %% setup
import torch
from torch import nn


class Checked(nn.Linear):
    def forward(self, x):
        x = super().forward(x).relu()
        if x.isnan().any():
            raise ValueError("the layer diverged")
        return x


class Stack(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


batches = [torch.randn(32, 64, device=DEVICE)] * 200
model = torch.compile(Stack(Checked(64, 64) for _ in range(12)).to(DEVICE), backend="aot_eager")
optimizer = torch.optim.Adam(model.parameters())
# %% train
for x in batches:
    optimizer.zero_grad()
    model(x).mean().backward()
    optimizer.step()
