# The weights land in the block that a large table has left, so that block can never be given back.
# %% expect
dict(
    finding="out-of-memory",
    raises="OutOfMemoryError",
    cause="fragmentation",
    says="expandable_segments",
    env={"SIMGPU_MEMORY_MB": "2048"},
    no_gain="the fix lets it finish",
)
# %% setup
import torch
from torch import nn

spread = torch.zeros(1100 * 2**18, device=DEVICE).std()
model = nn.Linear(64, 16384).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for _ in range(20):
    model(torch.zeros(19200, 64, device=DEVICE))[0].sum().item()
    optimizer.step()
