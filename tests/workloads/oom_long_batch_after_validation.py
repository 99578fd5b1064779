# The first batch after a proper validation is too long. Its graph is needed, and its outputs are not a leak.
# %% expect
dict(
    finding="out-of-memory",
    raises="OutOfMemoryError",
    cause="too-large",
    env={"SIMGPU_MEMORY_MB": "2048"},
    no_gain="the fix lets it finish",
)
# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*[layer for _ in range(8) for layer in (nn.Linear(256, 256), nn.Tanh())])

    def forward(self, x):
        hidden = self.layers(x)
        return {"hidden": hidden, "scores": hidden.softmax(-1), "mean": hidden.mean()}


model = Tagger().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(torch.zeros(64, 1, 256), batch_size=8)
# %% train
for length in (100, 40_000):
    model.train()
    for x in loader:
        outputs = model(x.to(DEVICE).repeat(1, length, 1))
        outputs["mean"].backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        for x in loader:
            outputs = model(x.to(DEVICE))
