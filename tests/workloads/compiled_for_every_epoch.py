# A compiled loss function reads the epoch's number from a module, and so is compiled again in each epoch.
# %% expect
dict(
    finding="recompiling",
    never=("host-code", "launch-bound", "slowdown"),
    line="annealed_loss(x)",
    steps=180,
    by_hand=("model.epoch = epoch", "model.epoch = torch.tensor(epoch)"),
)
# %% setup
import torch
from torch import nn

loader = torch.utils.data.DataLoader([torch.randn(512, 1024, device=DEVICE)] * 30, batch_size=None)
model = nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 1024)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


@torch.compile(backend="aot_eager")
def annealed_loss(x):
    return (model(x) / (1 + model.epoch)).square().mean()


# %% train
for epoch in range(6):
    model.epoch = epoch
    for x in loader:
        optimizer.zero_grad()
        annealed_loss(x).backward()
        optimizer.step()
