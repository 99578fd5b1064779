# A worker reads each clip from a network drive, and computes about as long on it in plain NumPy.
# %% expect
dict(finding="slow-storage", line="np.load", steps=40, slow_ms=5, by_hand=("root = SLOW", "root = LOCAL"))
# %% setup
import time

import numpy as np
import torch
from torch import nn

for n in range(240):
    np.save(LOCAL / f"{n}.npy", np.ones(4096, np.float32))
root = SLOW


class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 240

    def __getitem__(self, index):
        wave = np.load(root / f"{index}.npy")
        done_at = time.thread_time() + 0.007  # the same work on any machine
        while time.thread_time() < done_at:
            spectrum = np.abs(np.fft.rfft(wave.reshape(32, 128)))
        return spectrum.astype(np.float32)


loader = torch.utils.data.DataLoader(Clips(), batch_size=6, num_workers=1)
model = nn.Conv1d(32, 64, 3).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for x in loader:
    optimizer.zero_grad()
    model(x.to(DEVICE)).mean().backward()
    optimizer.step()
