# A list keeps one row of every batch, and with it the whole batch in shared memory.
# %% expect
dict(
    finding="memory-growth", line="previews.append", says="shared memory", steps=250, no_gain="the fix stops the growth"
)
# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    def __len__(self):
        return 250 * 4

    def __getitem__(self, index):
        return torch.ones(32, 2048)


loader = DataLoader(Rows(), 4, num_workers=1)
previews = []
model = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(2048, 2048, device=DEVICE)
# %% train
for batch in loader:
    output = model(x + batch[0, 0].to(DEVICE, non_blocking=True))
    optimizer.zero_grad()
    output.mean().backward()
    optimizer.step()
    last_output = output[0, 0].item()
    previews.append(batch[0, 0])
