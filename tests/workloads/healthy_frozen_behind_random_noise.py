# The data set repeats itself, but the loop adds noise on the GPU, so the frozen network's inputs never do.
# %% expect
dict(finding="gpu-bound", never="frozen-recomputed", steps=48)
# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Pictures(Dataset):
    pixels = torch.rand(6 * 32, 3, 64, 64)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, row):
        picture = self.pixels[row]
        return picture, row % 5


loader = DataLoader(Pictures(), batch_size=32, shuffle=True, pin_memory=True)
layers = [nn.Conv2d(3 if depth == 0 else 256, 256, 3, padding=1) for depth in range(3)]
network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(DEVICE).requires_grad_(False)
head = nn.Linear(256, 5).to(DEVICE)
optimizer = torch.optim.Adam(head.parameters())
# %% train
for epoch in range(8):
    for pictures, labels in loader:
        pictures = pictures.to(DEVICE, non_blocking=True)
        pictures = pictures + 0.05 * torch.randn_like(pictures)
        loss = nn.functional.cross_entropy(head(network(pictures)), labels.to(DEVICE, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
