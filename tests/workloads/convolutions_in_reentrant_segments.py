# Convolutions run in reentrant segments, with two batches to an update, although a batch needs little memory.
# %% expect
dict(
    finding="needless-checkpointing",
    line="checkpoint_sequential(self.body",
    by_hand=("(self.body, 6,", "(self.body, 1,"),
    what_if=dict(checkpointing=False),
)
# %% setup
import torch
import torch.utils.checkpoint
from torch import nn


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 256, 3, padding=1)
        self.body = nn.Sequential(
            *[layer for _ in range(12) for layer in (nn.Conv2d(256, 256, 3, padding=1), nn.ReLU())]
        )
        self.last = nn.Conv2d(256, 3, 3, padding=1)

    def forward(self, noisy):
        features = self.first(noisy)
        features = torch.utils.checkpoint.checkpoint_sequential(self.body, 6, features, use_reentrant=True)
        return self.last(features)


model = Denoiser().to(DEVICE)
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(torch.rand(50 * 8, 3, 32, 32), batch_size=8, pin_memory=True)
# %% train
for index, images in enumerate(loader):
    clean = images.to(DEVICE, non_blocking=True)
    (model(clean + torch.randn_like(clean)) - clean).square().mean().backward()
    if index % 2:
        optimizer.step()
        optimizer.zero_grad()
