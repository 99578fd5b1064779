# empty_cache() after every step waits for the GPU, so loading no longer overlaps its work.
# %% expect
dict(finding="sync-stall", line="empty_cache", steps=120, by_hand=("torch.cuda.empty_cache()", "pass"))
# %% setup
import time
import zlib

import torch
from torch import nn


class Articles(torch.utils.data.Dataset):
    text = " ".join(f"word{n}" for n in range(512))

    def __len__(self):
        return 120 * 4

    def __getitem__(self, index):
        done_at = time.thread_time() + 0.0025  # on any machine, a batch then takes less time than its kernels
        while time.thread_time() < done_at:
            tokens = [zlib.crc32(word.encode()) % 1000 for word in self.text.lower().split()]
        return torch.tensor(tokens)


loader = torch.utils.data.DataLoader(Articles(), batch_size=4, pin_memory=True)
layers = [nn.Embedding(1000, 1024), nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024), nn.Linear(1024, 1000)]
model = nn.Sequential(*layers).to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters())
# %% train
for tokens in loader:
    model(tokens.to(DEVICE, non_blocking=True)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.empty_cache()
