# The activations of all blocks together are more than this card holds, so they have to be recomputed.
# %% expect
dict(
    finding="gpu-bound",
    never="needless-checkpointing",
    steps=20,
    env={"SIMGPU_MEMORY_MB": "1536"},
    no_gain="Without checkpoints it runs out of memory",
)
# %% setup
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

blocks = nn.ModuleList(
    nn.Sequential(nn.Linear(128, 2048), nn.GELU(), nn.Linear(2048, 128), nn.Tanh()) for _ in range(12)
)
blocks.to(DEVICE)
optimizer = torch.optim.SGD(blocks.parameters(), lr=0.01)
points = torch.randn(12_000, 128).to(DEVICE)
# %% train
for _ in range(20):
    optimizer.zero_grad()
    x = points
    for block in blocks:
        x = x + checkpoint(block, x, use_reentrant=False)
    x.square().mean().backward()
    optimizer.step()
