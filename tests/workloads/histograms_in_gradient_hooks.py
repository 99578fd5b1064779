# A watcher's hooks take a histogram of every gradient at every tenth step. They run on autograd's thread.
# Whether the copy or the histogram takes longer depends on the machine.
# %% expect
dict(finding=("host-code", "sync-stall"), line="np.histogram", steps=100, by_hand=("every=10)", "every=1000)"))
# %% setup
import itertools

import numpy as np
import torch
from torch import nn

logged = {}


def watch(weight, every):
    calls = itertools.count(1)

    def note(gradient):
        if next(calls) % every == 0:
            logged[weight] = np.histogram(gradient.cpu().numpy(), bins=64)

    weight.register_hook(note)


loader = torch.utils.data.DataLoader(torch.randn(100 * 32, 32, 64), batch_size=32, pin_memory=True)
model = nn.Sequential(nn.Linear(64, 2048), *[nn.Linear(2048, 2048) for _ in range(4)]).to(DEVICE)
optimizer = torch.optim.Adam(model.parameters())
for weight in model.parameters():
    watch(weight, every=10)
# %% train
for x in loader:
    optimizer.zero_grad()
    loss = model(x.to(DEVICE, non_blocking=True)).mean()
    loss.backward()
    optimizer.step()
