# Plain PyTorch with no mask: short recordings, each filled up with zero frames to the longest that could ever come.
# %% expect
dict(
    finding="padding",
    line="F.pad(",
    steps=40,
    what_if=dict(trim_padding=True),
    by_hand=("MOST_FRAMES = 1000", "MOST_FRAMES = 300"),
)
# %% setup
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

MOST_FRAMES = 1000
clips = [torch.randn(length, 20) for length in torch.randint(120, 300, (640,)).tolist()]
frames = torch.stack([F.pad(clip, (0, 0, 0, MOST_FRAMES - len(clip))) for clip in clips])
loader = DataLoader(TensorDataset(frames, torch.randint(10, (640,))), batch_size=16, shuffle=True)


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = [layer for _ in range(4) for layer in (nn.Conv1d(640, 640, 5, padding=2), nn.ReLU())]
        self.body = nn.Sequential(nn.Conv1d(20, 640, 5, padding=2), *blocks)
        self.head = nn.Linear(640, 10)

    def forward(self, x):
        return self.head(self.body(x.transpose(1, 2)).amax(2))


model = Keywords().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for x, y in loader:
    loss = F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
