# The cell halves its batch until it fits, and then trains well. The errors that it catches are no failure.
# %% expect
dict(finding="gpu-bound", never="out-of-memory", env={"SIMGPU_MEMORY_MB": "2048"})
# %% setup
import torch
from torch import nn

model = nn.Sequential(nn.Linear(512, 8192), nn.ReLU(), nn.Linear(8192, 1)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch_size = 65536
# %% train
for _ in range(30):
    try:
        model(torch.zeros(batch_size, 512, device=DEVICE)).mean().backward()
    except torch.cuda.OutOfMemoryError:
        batch_size //= 2
    optimizer.step()
    optimizer.zero_grad()
