# A custom function's backward solves a system with NumPy, on autograd's thread, in every step.
# %% expect
dict(finding="host-code", line="solve(", steps=120, by_hand=("solve(system, system)", "system"))
# %% setup
import numpy as np
import torch
from numpy.linalg import solve
from torch import nn

system = np.random.default_rng(0).random((300, 300))


class Implicit(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        correction = solve(system, system)
        return gradient * float(correction[0, 0])


x = torch.randn(512, 1024, device=DEVICE)
model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for _ in range(120):
    optimizer.zero_grad()
    Implicit.apply(model(x)).mean().backward()
    optimizer.step()
