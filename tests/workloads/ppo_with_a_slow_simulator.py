# Rollouts under no_grad take most of the time, and each is followed by several epochs of updates. None is evaluation.
# %% expect
dict(
    finding="host-code",
    never=("evaluation", "slowdown"),
    steps=80,
    samples=80 * 128,
    by_hand=("range(60_000)", "range(600)"),
)
# %% setup
import torch
from torch import nn


def simulate(action):
    return sum(tick * action for tick in range(60_000))


net = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2)).to(DEVICE)
optimizer = torch.optim.Adam(net.parameters())
observation = torch.randn(1, 4, device=DEVICE)
rollout = torch.randn(128, 4, device=DEVICE)
# %% train
for _ in range(5):
    for _ in range(128):
        with torch.no_grad():
            action = net(observation).argmax().item()
        simulate(action)
    for _ in range(16):
        optimizer.zero_grad()
        net(rollout).mean().backward()
        optimizer.step()
