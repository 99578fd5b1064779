# The input is 35 tokens by 20 samples, as PyTorch's transformer takes it by default, and there is no DataLoader.
# %% expect
dict(finding="gpu-bound", steps=60, samples=60 * 20)
# %% setup
import torch
from torch import nn

layer = nn.TransformerEncoderLayer(2048, 8, 8192, device=DEVICE)
model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(35, 20, 2048, device=DEVICE)
# %% train
for _ in range(60):
    optimizer.zero_grad()
    model(x).mean().backward()
    optimizer.step()
