# A module's backward hook reads a norm back, so loading no longer hides behind the kernels.
# %% expect
dict(finding="sync-stall", line="norms.append", steps=100, by_hand=(".norm().item()", ".norm()"))
# %% setup
import time

import torch
from torch import nn

norms = []


def note_norm(module, inputs, outputs):
    norms.append(outputs[0].norm().item())


class Readings(torch.utils.data.Dataset):
    batch = torch.zeros(4096, 16).pin_memory()

    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(0.008)
        return self.batch


loader = torch.utils.data.DataLoader(Readings(), batch_size=None)
model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 2048), nn.Linear(2048, 3072)).to(DEVICE)
model[1].register_full_backward_hook(note_norm)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for x in loader:
    optimizer.zero_grad()
    model(x.to(DEVICE, non_blocking=True)).mean().backward()
    optimizer.step()
