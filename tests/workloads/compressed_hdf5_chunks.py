# Each row of a compressed HDF5 file lies in a large chunk, which is decompressed whole. The file is local.
# %% expect
dict(
    finding="slow-loading",
    line="self.rows[",
    phase="data",
    steps=50,
    by_hand=('compression="gzip", chunks=(512, 1024)', "chunks=None"),
)
# %% setup
import h5py
import numpy as np
import torch
from torch import nn

with h5py.File(LOCAL / "rows.h5", "w") as file:
    values = np.random.default_rng(0).integers(0, 4, (2048, 1024)).astype(np.float32)
    file.create_dataset("rows", data=values, compression="gzip", chunks=(512, 1024))


class Rows(torch.utils.data.Dataset):
    rows = h5py.File(LOCAL / "rows.h5", rdcc_nbytes=2**20)["rows"]

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return self.rows[index * 5]


loader = torch.utils.data.DataLoader(Rows(), batch_size=8, shuffle=True)
model = nn.Linear(1024, 8).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for x in loader:
    optimizer.zero_grad()
    model(x.to(DEVICE)).mean().backward()
    optimizer.step()
