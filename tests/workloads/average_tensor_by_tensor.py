# After each update, running averages of the weights are kept by hand, one tensor at a time.
# %% expect
dict(
    finding="python-loop",
    never="host-code",
    line="average.copy_(",
    steps=120,
    by_hand=("    one_by_one()", "    all_at_once()"),
)
# %% setup
import torch
from torch import nn

batches = [torch.randn(8, 384, 256, device=DEVICE)] * 120
model = nn.Sequential(*[nn.Linear(256, 256) for _ in range(24)]).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
weights = list(model.parameters())
averages = {decay: [weight.detach().clone() for weight in weights] for decay in (0.9, 0.99, 0.999, 0.9999)}


@torch.no_grad()
def one_by_one():
    for decay, tensors in averages.items():
        for average, weight in zip(tensors, weights):
            average.copy_(decay * average + (1 - decay) * weight)


@torch.no_grad()
def all_at_once():
    for decay, tensors in averages.items():
        torch._foreach_lerp_(tensors, weights, 1 - decay)


# %% train
for x in batches:
    optimizer.zero_grad()
    model(x).mean().backward()
    optimizer.step()
    one_by_one()
