# A click model has one table for each of its fields, and AdamW updates all their rows for a batch of 256.
# %% expect
dict(
    finding="dense-embedding",
    line="nn.Embedding(rows, 64",
    says="SparseAdam",
    steps=120,
    by_hand=("SPARSE = False", "SPARSE = True"),
    what_if=dict(sparse_embeddings=True),
)
# %% setup
import torch
from torch import nn

SPARSE = False
FIELDS = (900_000, 500_000, 200_000, 24)


class Clicks(nn.Module):
    def __init__(self):
        super().__init__()
        self.fields = nn.ModuleList(
            nn.Embedding(rows, 64, sparse=SPARSE and rows > 1000, device=DEVICE) for rows in FIELDS
        )
        layers = [nn.Linear(64 * len(FIELDS), 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 1)]
        self.top = nn.Sequential(*layers).to(DEVICE)

    def forward(self, ids):
        return self.top(torch.cat([table(ids[:, field]) for field, table in enumerate(self.fields)], 1))[:, 0]


model = Clicks()
tables = [table.weight for table in model.fields if table.sparse]
others = [weight for weight in model.parameters() if not any(weight is table for table in tables)]
optimizers = [torch.optim.AdamW(others), *([torch.optim.SparseAdam(tables)] if tables else [])]
ids = torch.stack([torch.randint(rows, (120, 256)) for rows in FIELDS], -1).to(DEVICE)
clicked = torch.rand(120, 256).round().to(DEVICE)
# %% train
for batch, labels in zip(ids, clicked):
    model.zero_grad()
    nn.functional.binary_cross_entropy_with_logits(model(batch), labels).backward()
    nn.utils.clip_grad_norm_(others, 1.0)
    for optimizer in optimizers:
        optimizer.step()
