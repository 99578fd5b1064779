# With dynamic=False, each new sequence length compiles the model again, until Dynamo gives up.
# %% expect
dict(finding="recompiling", line="model(", steps=100, by_hand=("width = max(map(len, rows))", "width = 128"))
# %% setup
import random

import torch
from torch import nn


def collate(rows):
    width = max(map(len, rows))
    return torch.stack([nn.functional.pad(row, (0, width - len(row))) for row in rows])


random.seed(0)
sentences = [torch.randint(1, 1000, (random.randint(40, 128),)) for _ in range(100 * 8)]
loader = torch.utils.data.DataLoader(sentences, batch_size=8, collate_fn=collate, pin_memory=True)
network = nn.Sequential(nn.Embedding(1000, 512), nn.Linear(512, 4096), nn.GELU(), nn.Linear(4096, 512)).to(DEVICE)
model = torch.compile(network, backend="aot_eager", dynamic=False)
optimizer = torch.optim.AdamW(model.parameters())
# %% train
for tokens in loader:
    optimizer.zero_grad()
    loss = model(tokens.to(DEVICE, non_blocking=True)).square().mean()
    loss.backward()
    optimizer.step()
