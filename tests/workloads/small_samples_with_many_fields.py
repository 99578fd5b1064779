# Small samples in memory, each a dict of many tensors. Workers would make the loop slower.
# %% expect
dict(
    finding="slow-loading",
    phase="data",
    steps=600,
    what_if={"num_workers": 2},
    faster=False,
    by_hand=("num_workers=0", "num_workers=2"),
)
# %% setup
import torch
from torch import nn

graphs = [{f"field{n}": torch.ones(4 + index % 9, 16) for n in range(12)} for index in range(96)]


def join(samples):
    return {name: torch.cat([sample[name] + 1 for sample in samples]) for name in samples[0]}


loader = torch.utils.data.DataLoader(graphs * 200, batch_size=32, collate_fn=join, num_workers=0)
model = nn.Linear(16, 1).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for batch in loader:
    optimizer.zero_grad()
    model(batch["field0"].to(DEVICE)).mean().backward()
    optimizer.step()
