# The batch has been made smaller, but the traceback of the last attempt still holds that attempt's step.
# %% expect
dict(
    finding="out-of-memory",
    raises="OutOfMemoryError",
    cause="leftovers",
    says="old tracebacks",
    env={"SIMGPU_MEMORY_MB": "2048"},
    no_gain="the fix lets it finish",
)
# %% setup
import torch
from torch import nn

model = nn.Sequential(*[layer for _ in range(12) for layer in (nn.Linear(256, 256), nn.Tanh())]).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def train(batch_size):
    for _ in range(20):
        model(torch.zeros(batch_size, 256, device=DEVICE)).mean().backward()
        optimizer.step()


assert not get_ipython().run_cell("train(200_000)").success
# %% train
train(50_000)
