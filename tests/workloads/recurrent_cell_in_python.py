# A hand-made recurrent network: the loop calls the model forty times for each batch.
# %% expect
dict(finding="python-loop", line="state = cell(", steps=120, samples=1920, by_hand=("split(16)", "split(128)"))
# %% setup
import torch
from torch import nn

series = torch.randn(1920, 40, 8, device=DEVICE)
cell = nn.Linear(8 + 64, 64).to(DEVICE)
optimizer = torch.optim.Adam(cell.parameters())
# %% train
for batch in series.split(16):
    state = torch.zeros(len(batch), 64, device=DEVICE)
    for moment in batch.unbind(1):
        state = cell(torch.cat([moment, state], 1)).tanh()
    optimizer.zero_grad()
    state.mean().backward()
    optimizer.step()
