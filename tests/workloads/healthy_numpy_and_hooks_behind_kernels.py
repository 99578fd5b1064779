# forward and a gradient hook both work in NumPy, but nothing waits for the GPU, so it all hides behind the kernels.
# %% expect
dict(finding="gpu-bound", steps=100, by_hand=("np.sort(noise)[0]", "1"))
# %% setup
import numpy as np
import torch
from torch import nn

noise = np.random.default_rng(0).random(200_000)


class Jittered(nn.Sequential):
    def forward(self, x):
        return super().forward(x * float(np.sort(noise)[0]))


x = torch.randn(4096, 2048, device=DEVICE)
model = Jittered(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048)).to(DEVICE)
model[0].weight.register_hook(lambda gradient: gradient * float(np.sort(noise)[0]))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for _ in range(100):
    optimizer.zero_grad()
    model(x).mean().backward()
    optimizer.step()
