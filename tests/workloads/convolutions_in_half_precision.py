# A convolutional network under autocast, with its images in PyTorch's default layout.
# %% expect
dict(
    finding="gpu-bound",
    steps=80,
    what_if={"channels_last": True},
    by_hand=(".to(DEVICE)\n", ".to(DEVICE, memory_format=torch.channels_last)\n"),
)
# %% setup
import torch
from torch import nn


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


loader = torch.utils.data.DataLoader(torch.randn(80 * 32, 3, 48, 48), batch_size=32, pin_memory=True)
model = nn.Sequential(block(3, 256), block(256, 256), block(256, 256), nn.AdaptiveAvgPool2d(1)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
# %% train
for images in loader:
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(images.to(DEVICE, non_blocking=True)).mean()
    loss.backward()
    optimizer.step()
