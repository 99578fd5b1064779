# The data set is a list of Python objects. Forked workers copy each page that they read, beyond the job's memory.
# %% expect
dict(finding="memory-growth", says="workers are copying", steps=330, no_gain="the fix stops the growth")
# %% setup
import os

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Documents(Dataset):
    def __init__(self):
        self.texts = [b"x" * (4000 + index % 2) for index in range(200_000)]

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return len(self.texts[index])


loader = DataLoader(Documents(), 256, num_workers=1, multiprocessing_context="fork")
model = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(2048, 2048, device=DEVICE)
memory = psutil.Process().memory_info()
os.environ["SLURM_MEM_PER_NODE"] = str((memory.rss - memory.shared) // 2**20 + 650)
# %% train
for _, lengths in zip(range(330), loader):
    output = model(x * lengths[0].to(DEVICE, non_blocking=True))
    optimizer.zero_grad()
    output.mean().backward()
    optimizer.step()
    last_output = output[0, 0].item()
