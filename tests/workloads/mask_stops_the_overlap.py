# Indexing with a mask waits for the whole step's kernels, so loading no longer hides behind them. No probe sees it.
# %% expect
dict(finding="sync-stall", line="losses[labelled]", steps=100, by_hand=("losses[labelled]", "losses * labelled"))
# %% setup
import time

import torch
from torch import nn


class Readings(torch.utils.data.Dataset):
    batch = torch.zeros(4096, 16).pin_memory()

    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(0.008)
        return self.batch


loader = torch.utils.data.DataLoader(Readings(), batch_size=None)
model = nn.Sequential(nn.Linear(16, 2048), nn.Linear(2048, 3072)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
labelled = torch.ones(4096, dtype=torch.bool, device=DEVICE)
history = []
# %% train
for x in loader:
    losses = model(x.to(DEVICE, non_blocking=True)).mean(1)
    optimizer.zero_grad()
    losses.mean().backward()
    optimizer.step()
    kept = losses[labelled]
    history.append(kept.detach())
