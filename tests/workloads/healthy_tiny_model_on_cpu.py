# A tiny model with no GPU. Its steps are shorter than a turn on a core, so a neighbour can distort their phases.
# %% expect
dict(finding="cpu-bound", steps=1024, env={"SIMGPU_COUNT": "0"})
# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

features = torch.randn(8192, 8)
table = TensorDataset(features, features.sum(1, keepdim=True).sin())
loader = DataLoader(table, batch_size=8, shuffle=True)
hidden = [layer for _ in range(6) for layer in (nn.Linear(32, 32), nn.Tanh())]
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), *hidden, nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters())
# %% train
for x, y in loader:
    loss = nn.functional.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
