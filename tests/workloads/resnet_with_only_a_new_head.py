# Transfer learning: a ResNet whose layers are all frozen but `fc` sees the same scans in every epoch.
# %% expect
dict(
    finding="frozen-recomputed",
    line="model(",
    steps=60,
    says="fits on the GPU",
    what_if=dict(cache_frozen=True),
    by_hand=("= model(scans.to(DEVICE, non_blocking=True) / 255)", "= model.fc(kept_features(scans, rows))"),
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

table, seen = torch.empty(count, 2048, device=DEVICE), set()


def kept_features(scans, rows):
    on_gpu = rows.to(DEVICE, non_blocking=True)
    if not seen.issuperset(rows.tolist()):
        table[on_gpu] = nn.Sequential(*list(model.children())[:-1])(scans.to(DEVICE) / 255).flatten(1)
        seen.update(rows.tolist())
    return table[on_gpu]


# %% train
for epoch in range(10):
    for scans, labels, rows in loader:
        scores = model(scans.to(DEVICE, non_blocking=True) / 255)
        loss = nn.functional.cross_entropy(scores, labels.to(DEVICE, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
