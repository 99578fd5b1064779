# A linear probe sends the same images through a frozen VGG in every epoch.
# After https://github.com/kumarkrishna/fastssl/issues/28
# %% expect
dict(
    finding="frozen-recomputed",
    line="backbone(",
    steps=48,
    what_if=dict(cache_frozen=True),
    by_hand=("= backbone(images.to(DEVICE, non_blocking=True))", "= kept[rows.to(DEVICE, non_blocking=True)]"),
)
# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models.vgg import cfgs, make_layers

count = 8 * 64
pixels = torch.randn(count, 3, 96, 96)
data = TensorDataset(pixels, torch.arange(count) % 10, torch.arange(count))
loader = DataLoader(data, batch_size=64, shuffle=True, pin_memory=True)
backbone = nn.Sequential(make_layers(cfgs["D"]), nn.AdaptiveAvgPool2d(1), nn.Flatten())
backbone.to(DEVICE).eval().requires_grad_(False)
probe = nn.Linear(512, 10).to(DEVICE)
optimizer = torch.optim.Adam(probe.parameters())

# For the change by hand: what a first epoch would leave, since the what-if measures the later ones.
kept = torch.cat([backbone(part.to(DEVICE)) for part in pixels.split(64)])
# %% train
for epoch in range(6):
    for images, labels, rows in loader:
        with torch.no_grad():
            features = backbone(images.to(DEVICE, non_blocking=True))
        loss = nn.functional.cross_entropy(probe(features), labels.to(DEVICE, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
