# Neither the model nor the batches are moved to the card, and the loop counts its right answers.
# %% expect
dict(
    finding="gpu-unused",
    steps=200,
    env={"CORES": "1"},
    what_if={"device": "cuda"},
    by_hand=(
        "for x, y in loader:\n",
        "model.cuda()\nfor x, y in loader:\n    x, y = x.cuda(), y.cuda()\n",
    ),
)
# %% setup
import torch
from torch import nn

rows = torch.utils.data.TensorDataset(torch.randn(200 * 32, 3, 12, 12), torch.randint(10, (200 * 32,)))
loader = torch.utils.data.DataLoader(rows, batch_size=32)
blocks = [nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(8)]
model = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), *blocks, nn.Flatten(), nn.Linear(32 * 12 * 12, 10))
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
correct = 0
# %% train
for x, y in loader:
    scores = model(x)
    optimizer.zero_grad()
    criterion(scores, y).backward()
    optimizer.step()
    correct += (scores.argmax(1) == y).sum()
