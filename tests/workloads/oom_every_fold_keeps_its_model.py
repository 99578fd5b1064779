# A cross-validation keeps each fold's model on the card.
# %% expect
dict(
    finding="out-of-memory",
    raises="OutOfMemoryError",
    cause="growth",
    says="`models`",
    line="models.append",
    env={"SIMGPU_MEMORY_MB": "2048"},
    no_gain="the fix lets it finish",
)
# %% setup
import torch
from torch import nn

x = torch.zeros(8, 4096, device=DEVICE)
# %% train
models = []
for _fold in range(20):
    model = nn.Sequential(nn.Linear(4096, 4096, device=DEVICE), nn.Linear(4096, 4096, device=DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(5):
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
    models.append(model)
