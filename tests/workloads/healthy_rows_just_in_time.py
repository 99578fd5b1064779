# Rows are joined one by one, which takes most of a step but hides behind the kernels. A busy neighbour uncovers it.
# %% expect
dict(finding="gpu-bound", steps=100, by_hand=("shuffle=True", "shuffle=False"))
# %% setup
import torch
from torch import nn

rows = torch.utils.data.TensorDataset(torch.ones(100 * 2048, 1, 2), torch.ones(100 * 2048))
loader = torch.utils.data.DataLoader(rows, batch_size=2048, shuffle=True, pin_memory=True)
model = nn.Sequential(nn.Conv1d(1, 1024, 1), nn.ReLU(), nn.Conv1d(1024, 2048, 3, padding=1)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for x, _ in loader:
    optimizer.zero_grad()
    model(x.to(DEVICE, non_blocking=True)).mean().backward()
    optimizer.step()
