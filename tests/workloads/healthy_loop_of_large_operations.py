# The model is applied 16 times in a Python loop, and each time gives the GPU plenty to do.
# %% expect
dict(finding="gpu-bound", steps=40)
# %% setup
import torch
from torch import nn

batches = [torch.randn(1024, 2048, device=DEVICE)] * 40
cell = nn.Linear(2048, 2048).to(DEVICE)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.01)
# %% train
for state in batches:
    for _ in range(16):
        state = state + cell(state).tanh()
    optimizer.zero_grad()
    state.mean().backward()
    optimizer.step()
