# An earlier experiment's model and optimizer still fill most of the card.
# %% expect
dict(
    finding="out-of-memory",
    raises="OutOfMemoryError",
    cause="leftovers",
    says="first_optimizer",
    env={"SIMGPU_MEMORY_MB": "2048"},
    no_gain="the fix lets it finish",
)
# %% setup
import torch
from torch import nn

first_model = nn.Sequential(*[nn.Linear(4096, 4096, device=DEVICE) for _ in range(6)])
first_optimizer = torch.optim.Adam(first_model.parameters(), foreach=False)
first_model(torch.zeros(8, 4096, device=DEVICE)).mean().backward()
first_optimizer.step()
# %% train
model = nn.Sequential(nn.Linear(64, 32768), nn.ReLU(), nn.Linear(32768, 1)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(20):
    model(torch.zeros(2048, 64, device=DEVICE)).mean().backward()
    optimizer.step()
