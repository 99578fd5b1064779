# Transfer learning: a ResNet whose layers are all frozen but `fc` sees the same scans in every epoch.
# %% expect
dict(
    finding="frozen-recomputed",
    line="model(",
    steps=60,
    says="fits on the GPU",
    what_if=dict(cache_frozen=True),
    by_hand=(
        "= model(scans.to(DEVICE, non_blocking=True) / 255)",
        "= model.fc(kept[rows.to(DEVICE, non_blocking=True)])",
    ),
)
# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet50

count = 6 * 32
pixels = torch.randint(256, (count, 3, 192, 192), dtype=torch.uint8)
data = TensorDataset(pixels, torch.arange(count) % 4, torch.arange(count))
loader = DataLoader(data, batch_size=32, shuffle=True, pin_memory=True)
model = resnet50().requires_grad_(False)
model.fc = nn.Linear(2048, 4)
model.to(DEVICE).eval()
optimizer = torch.optim.SGD(model.fc.parameters(), lr=0.01, momentum=0.9)

# For the change by hand: what a first epoch would leave, since the what-if measures the later ones.
body = nn.Sequential(*list(model.children())[:-1], nn.Flatten())
kept = torch.cat([body(part.to(DEVICE) / 255) for part in pixels.split(32)])
# %% train
for epoch in range(10):
    for scans, labels, rows in loader:
        scores = model(scans.to(DEVICE, non_blocking=True) / 255)
        loss = nn.functional.cross_entropy(scores, labels.to(DEVICE, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
