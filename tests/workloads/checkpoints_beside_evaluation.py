# A checkpoint and an evaluation each take about a fifth or less of the time, but together they take a third of it.
# %% expect
dict(finding=("host-code", "evaluation"), steps=200, by_hand=("step % 40 ==", "step % 400 =="))
# %% setup
import time

import torch
from torch import nn

x = torch.randn(1024, 2048, device=DEVICE)
model = nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(4)]).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def save_checkpoint():
    time.sleep(0.11)


# %% train
for step in range(1, 201):
    loss = model(x).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    loss.item()
    if step % 40 == 20:
        save_checkpoint()
    if step % 40 == 0:
        with torch.no_grad():
            for _ in range(36):
                model(x).mean().item()
