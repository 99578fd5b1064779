# Validation adds up its losses with autograd on, so every batch's graph stays.
# %% expect
dict(
    finding="out-of-memory",
    raises="OutOfMemoryError",
    cause="evaluation-graph",
    says="`validation_loss`",
    line="validation_loss +=",
    env={"SIMGPU_MEMORY_MB": "2048"},
    no_gain="the fix lets it finish",
)
# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader

model = nn.Sequential(nn.Linear(16, 65536), nn.ReLU(), nn.Linear(65536, 16)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
training = DataLoader(torch.randn(2560, 16), batch_size=256)
validation = DataLoader(torch.randn(25600, 16), batch_size=256)
# %% train
for x in training:
    optimizer.zero_grad()
    model(x.to(DEVICE)).mean().backward()
    optimizer.step()
model.eval()
validation_loss = 0
for x in validation:
    validation_loss += model(x.to(DEVICE)).mean()
