# Every sample is decompressed, but that hides behind the kernels.
# %% expect
dict(finding="gpu-bound", steps=100, by_hand=("np.savez_compressed(", "np.savez("))
# %% setup
import numpy as np
import torch
from torch import nn

np.savez_compressed(LOCAL / "walk.npz", walk=np.ones((1, 128), np.float32))


class Walks(torch.utils.data.Dataset):
    def __len__(self):
        return 3200

    def __getitem__(self, index):
        return np.load(LOCAL / "walk.npz")["walk"]


loader = torch.utils.data.DataLoader(Walks(), batch_size=32, pin_memory=True)
model = nn.Sequential(nn.Conv1d(1, 1024, 1), nn.ReLU(), nn.Conv1d(1024, 2048, 3)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for x in loader:
    optimizer.zero_grad()
    model(x.to(DEVICE, non_blocking=True)).mean().backward()
    optimizer.step()
