# The model is compiled three times: at first, for an epoch's shorter last batch, and for evaluation.
# %% expect
dict(finding="gpu-bound", steps=82)
# %% setup
import torch
from torch import nn

loader = torch.utils.data.DataLoader(torch.randn(40 * 32 + 20, 64, 32), batch_size=32, pin_memory=True)
held_out = torch.randn(4, 32, 64, 32, device=DEVICE)
layers = nn.Sequential(nn.Linear(32, 4096), nn.Dropout(), nn.Linear(4096, 2048)).to(DEVICE)
model = torch.compile(layers, backend="aot_eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for _ in range(2):
    model.train()
    for x in loader:
        optimizer.zero_grad()
        model(x.to(DEVICE, non_blocking=True)).mean().backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        losses = [model(x).mean() for x in held_out]
