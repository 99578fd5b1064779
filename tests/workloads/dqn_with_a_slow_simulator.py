# After CleanRL's DQN: the agent acts with gradients on, and learns at every tenth tick. The simulator takes the time.
# %% expect
dict(
    finding="host-code",
    never="evaluation",
    steps=60,
    samples=60 * 128,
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
replayed = torch.randn(128, 4, device=DEVICE)
# %% train
for tick in range(600):
    action = net(observation).argmax().item()
    simulate(action)
    if tick % 10 == 9:
        optimizer.zero_grad()
        net(replayed).mean().backward()
        optimizer.step()
