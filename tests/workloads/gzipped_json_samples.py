# Each sample is a gzipped JSON file of numbers. Parsing it takes far longer than reading or decompressing it.
# %% expect
dict(finding="slow-loading", line="json.load", phase="data", steps=50, by_hand=("json.load(file)", "values"))
# %% setup
import gzip
import json

import numpy as np
import torch
from torch import nn

values = np.random.default_rng(0).random(20_000).tolist()
(LOCAL / "signal.json.gz").write_bytes(gzip.compress(json.dumps(values).encode()))


class Signals(torch.utils.data.Dataset):
    def __len__(self):
        return 300

    def __getitem__(self, index):
        with gzip.open(LOCAL / "signal.json.gz") as file:
            signal = json.load(file)
        return torch.tensor(signal[:256])


loader = torch.utils.data.DataLoader(Signals(), batch_size=6)
model = nn.Linear(256, 8).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for x in loader:
    optimizer.zero_grad()
    model(x.to(DEVICE)).mean().backward()
    optimizer.step()
