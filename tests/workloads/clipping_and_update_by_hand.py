# Clipping and an update without an optimizer are training, not chores to do less often.
# %% expect
dict(finding=("launch-bound", "python-loop"), steps=300, no_gain="a larger batch changes the work")
# %% setup
import torch
from torch import nn

layer = nn.TransformerEncoderLayer(64, 2, 64)
model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).to(DEVICE)
x = torch.randn(35, 20, 64, device=DEVICE)
# %% train
for _ in range(300):
    model.zero_grad()
    model(x).mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    for weight in model.parameters():
        weight.data.add_(weight.grad, alpha=-0.1)
