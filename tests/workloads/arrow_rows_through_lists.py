# Rows of an Arrow table become Python lists, and those become tensors, in every epoch.
# %% expect
dict(
    finding="slow-loading",
    line="torch.tensor",
    phase="data",
    steps=80,
    by_hand=("column[index % 64].as_py()", "values[index % 64]"),
)
# %% setup
import numpy as np
import pyarrow as pa
import torch
from torch import nn

values = np.ones((64, 8192), np.float32)
column = pa.table({"embedding": list(values)})["embedding"]


class Embeddings(torch.utils.data.Dataset):
    def __len__(self):
        return 80 * 16

    def __getitem__(self, index):
        return torch.tensor(column[index % 64].as_py())


loader = torch.utils.data.DataLoader(Embeddings(), batch_size=16)
model = nn.Linear(8192, 8).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for x in loader:
    optimizer.zero_grad()
    model(x.to(DEVICE)).mean().backward()
    optimizer.step()
