# With no GPU, each step runs sixty small pieces of bookkeeping. No line stands out, but the model is a sliver.
# %% expect
dict(finding="unexplained", steps=300, env={"SIMGPU_COUNT": "0"}, no_gain="there is no one fix")
# %% setup
import torch
from torch import nn

torch.set_num_threads(1)
model = nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(32, 16)
# A generated report with sixty statistics, one on each line.
lines = [f"    totals[{number}] = sum(range(12_000))" for number in range(60)]
get_ipython().run_cell("\n".join(["def update(totals):", *lines]), store_history=True)
totals = {}
# %% train
for _ in range(300):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    update(totals)
