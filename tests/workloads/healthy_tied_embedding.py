# A language model's large table is also its output layer, so every row has a gradient and must be updated.
# %% expect
dict(finding="gpu-bound", never="dense-embedding", steps=100, no_gain="Every row is used")
# %% setup
import torch
from torch import nn


class NextWord(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(250_000, 256, device=DEVICE)
        self.mix = nn.Linear(4 * 256, 256, device=DEVICE)

    def forward(self, context):
        return self.mix(self.words(context).flatten(1)).tanh() @ self.words.weight.T


model = NextWord()
optimizer = torch.optim.Adam(model.parameters())
windows = torch.randint(250_000, (100, 64, 5)).to(DEVICE)
# %% train
for window in windows:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(window[:, :4]), window[:, 4]).backward()
    optimizer.step()
