# Training never waits for the GPU, so its kernels are still queued when evaluation begins. Evaluation takes a sixth.
# %% expect
dict(finding="gpu-bound", never="evaluation", steps=160, samples=160 * 1024)
# %% setup
import torch
from torch import nn

x = torch.randn(1024, 2048, device=DEVICE)
model = nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(4)]).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
# %% train
for _ in range(4):
    for _ in range(40):
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
    with torch.no_grad():
        for _ in range(20):
            model(x).mean().item()
