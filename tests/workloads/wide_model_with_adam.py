# Many weights and few samples, so that Adam's passes over its state take much of each step.
# %% expect
dict(
    finding="gpu-bound",
    steps=100,
    what_if={"fused_optimizer": True},
    by_hand=("lr=1e-4)", "lr=1e-4, fused=True)"),
)
# %% setup
import torch
from torch import nn

loader = torch.utils.data.DataLoader(torch.randn(100 * 128, 256), batch_size=128, pin_memory=True)
model = nn.Sequential(nn.Linear(256, 6144), nn.GELU(), nn.Linear(6144, 6144), nn.GELU(), nn.Linear(6144, 1)).to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
# %% train
for x in loader:
    optimizer.zero_grad()
    model(x.to(DEVICE, non_blocking=True)).mean().backward()
    optimizer.step()
