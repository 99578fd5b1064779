# A language model's logits for a batch of eight do not fit; those for four would.
# %% expect
dict(
    finding="out-of-memory",
    raises="OutOfMemoryError",
    cause="too-large",
    says="a batch of 8",
    line="cross_entropy",
    env={"SIMGPU_MEMORY_MB": "2048"},
    no_gain="the fix lets it finish",
)
# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader

loader = DataLoader(torch.randint(25000, (64, 1025)), batch_size=8, shuffle=True)
model = nn.Sequential(nn.Embedding(25000, 64), nn.GELU(), nn.Linear(64, 25000)).to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters())
# %% train
for text in loader:
    text = text.to(DEVICE)
    nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
