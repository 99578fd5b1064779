# A dict gains 64 KB a step. That fills the card only after hours, but within the job's two days.
# %% expect
dict(
    finding="memory-growth",
    line="examples[step]",
    says="the job has 48 h",
    steps=300,
    env={"SIMGPU_MEMORY_MB": "81920"},
    no_gain="the fix stops the growth",
)
# %% setup
import os
import time

import torch
from torch import nn

os.environ["SLURM_JOB_END_TIME"] = str(int(time.time()) + 48 * 3600)
examples = {}
model = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(2048, 2048, device=DEVICE)
# %% train
for step in range(300):
    output = model(x)
    optimizer.zero_grad()
    output.mean().backward()
    optimizer.step()
    examples[step] = output[:8].detach().clone()
