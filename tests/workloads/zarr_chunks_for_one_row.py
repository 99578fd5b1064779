# Zarr decompresses a large chunk for each row, on threads of its own. The loop's thread waits, but not for the disk.
# %% expect
dict(finding="slow-loading", line="rows[index", phase="data", steps=50, by_hand=("(1024, 1024)", "(8, 1024)"))
# %% setup
import numpy as np
import torch
import zarr
from torch import nn

values = np.random.default_rng(0).integers(0, 4, (2048, 1024)).astype(np.float32)
rows = zarr.create_array(LOCAL / "rows.zarr", data=values, chunks=(1024, 1024))


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return rows[index * 5].copy()


loader = torch.utils.data.DataLoader(Rows(), batch_size=8, shuffle=True)
model = nn.Linear(1024, 8).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for x in loader:
    optimizer.zero_grad()
    model(x.to(DEVICE)).mean().backward()
    optimizer.step()
