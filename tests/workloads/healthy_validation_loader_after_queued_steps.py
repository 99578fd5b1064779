# The losses stay on the GPU, so an epoch's kernels are still queued when the validation loader starts.
# %% expect
dict(finding="gpu-bound", never="evaluation", steps=150, samples=150 * 1024)
# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader

loader = DataLoader(torch.randn(50, 1024, 2048, device=DEVICE), batch_size=None)
validation = DataLoader(torch.randn(10, 1024, 2048, device=DEVICE), batch_size=None)
model = nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(4)]).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
# %% train
for _ in range(3):
    model.train()
    for x in loader:
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        score = sum(model(x).mean() for x in validation).item()
