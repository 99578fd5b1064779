# On the CPU, a functional loss, zero_grad, clipping and a scheduler take much of a small step. All are training.
# %% expect
dict(finding="cpu-bound", steps=1500, env={"SIMGPU_COUNT": "0"})
# %% setup
import torch
from torch import nn

torch.set_num_threads(1)
x, y = torch.randn(256, 64), torch.randn(256, 2)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1500)
# %% train
for _ in range(1500):
    loss = nn.functional.mse_loss(model(x), y)
    model.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
