# A comprehension between the forward and backward passes calls a loss function for each sample.
# %% expect
dict(
    finding="python-loop",
    never="host-code",
    line="for guess, truth in",
    steps=150,
    by_hand=("sum(distance(guess, truth) for guess, truth in zip(guesses, y))", "distance(guesses, y)"),
    env={"SIMGPU_COUNT": "0", "CORES": "1"},
)
# %% setup
import torch
from torch import nn

batches = [(torch.randn(128, 32), torch.randn(128, 4))] * 150
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)


def distance(guess, truth):
    error = guess - truth
    return (error.square() + 1).sqrt().sum()


# %% train
for x, y in batches:
    guesses = model(x)
    loss = sum(distance(guess, truth) for guess, truth in zip(guesses, y))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
