# Each block is checkpointed, as in the large model that the code came from. This one leaves the card nearly empty.
# %% expect
dict(
    finding="needless-checkpointing",
    line="checkpoint(block, x",
    steps=40,
    by_hand=("checkpoint(block, x, use_reentrant=False)", "block(x)"),
    what_if=dict(checkpointing=False),
)
# %% setup
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768), nn.Dropout(0.1))
            for _ in range(6)
        )
        self.head = nn.Linear(768, 10)

    def forward(self, x):
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        return self.head(x.mean(1))


model = Mixer().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
patches = torch.randn(8, 196, 768).to(DEVICE)
labels = torch.randint(10, (40, 8)).to(DEVICE)
# %% train
for target in labels:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(patches), target).backward()
    optimizer.step()
