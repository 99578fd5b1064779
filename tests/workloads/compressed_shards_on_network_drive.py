# A generator opens a compressed shard on a network drive for each batch: waiting and decompressing share the time.
# %% expect
dict(finding="slow-storage", line="np.load", steps=50, slow_ms=25, by_hand=("root = SLOW", "root = LOCAL"))
# %% setup
import numpy as np
import torch
from torch import nn

np.savez_compressed(LOCAL / "0.npz", x=np.random.default_rng(0).integers(0, 4, (64, 20_000)).astype(np.float32))
for n in range(1, 50):
    (LOCAL / f"{n}.npz").hardlink_to(LOCAL / "0.npz")
root = SLOW


def batches():
    for n in range(50):
        shard = np.load(root / f"{n}.npz")["x"]
        yield torch.from_numpy(shard[:, :256])


model = nn.Linear(256, 8).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for x in batches():
    optimizer.zero_grad()
    model(x.to(DEVICE)).mean().backward()
    optimizer.step()
