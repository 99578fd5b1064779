# After nanoGPT: no DataLoader, and the loss is estimated on 40 random batches after every 10 steps.
# %% expect
dict(finding="evaluation", steps=60, samples=60 * 1024, by_hand=("step % 10 == 0", "step % 60 == 0"))
# %% setup
import torch
from torch import nn

rows = torch.randn(8192, 2048, device=DEVICE)
model = nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(4)]).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def get_batch():
    start = torch.randint(len(rows) - 1024, ()).item()
    return rows[start : start + 1024]


@torch.no_grad()
def estimate_loss():
    model.eval()
    losses = [model(get_batch()).mean().item() for _ in range(40)]
    model.train()
    return sum(losses) / len(losses)


# %% train
for step in range(60):
    if step % 10 == 0:
        estimate_loss()
    optimizer.zero_grad()
    model(get_batch()).mean().backward()
    optimizer.step()
