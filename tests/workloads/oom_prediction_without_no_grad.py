# One prediction for the whole test set would fit, but autograd saves every layer's result.
# %% expect
dict(
    finding="out-of-memory",
    raises="OutOfMemoryError",
    cause="evaluation-graph",
    line="scores = model(",
    env={"SIMGPU_MEMORY_MB": "2048"},
    no_gain="the fix lets it finish",
)
# %% setup
import torch
from torch import nn


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(24))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


model = Deep().to(DEVICE).eval()
test_set = torch.zeros(131072, 256, device=DEVICE)
# %% train
scores = model(test_set)
