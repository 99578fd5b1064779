# forward builds a table from CPU tensors in every step, with the same operators that it uses on the GPU.
# %% expect
dict(finding="host-code", line="torch.sin", steps=150, by_hand=("torch.sin(self.angles)", "self.angles"))
# %% setup
import torch
from torch import nn

torch.set_num_threads(1)


class Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.angles = torch.rand(4096, 512, dtype=torch.float64)
        self.net = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1))

    def forward(self, x):
        x = x * 2
        table = torch.sin(self.angles)
        return self.net(x + table[: len(x)].to(x))


x = torch.randn(16, 512, device=DEVICE)
model = Positioned().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for _ in range(150):
    optimizer.zero_grad()
    model(x).mean().backward()
    optimizer.step()
