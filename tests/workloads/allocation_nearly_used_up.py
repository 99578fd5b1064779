# The loop is sound, but a table in the notebook takes nearly all of the job's memory.
# %% expect
dict(finding="memory-limit", steps=100, no_gain="the fix leaves room")
# %% setup
import os

import psutil
import torch
from torch import nn

table = torch.ones(2**27)
model = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(2048, 2048, device=DEVICE)
memory = psutil.Process().memory_info()
os.environ["SLURM_MEM_PER_NODE"] = str(int(1.08 * (memory.rss - memory.shared)) // 2**20)
# %% train
for _ in range(100):
    output = model(x)
    optimizer.zero_grad()
    output.mean().backward()
    optimizer.step()
