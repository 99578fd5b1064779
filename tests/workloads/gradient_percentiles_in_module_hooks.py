# Backward hooks on every convolution keep percentiles of the gradient, to look for vanishing gradients.
# %% expect
dict(
    finding="host-code",
    never="sync-stall",
    line="percentile",
    steps=50,
    by_hand=("layer.register_full_backward_hook(Probe())", "pass"),
)
# %% setup
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader


class Probe:
    history = []

    def __call__(self, module, grad_in, grad_out):
        self.history.append(np.percentile(grad_out[0].abs().cpu().numpy(), [5, 50, 95]))


model = nn.Sequential(
    nn.Conv2d(3, 64, 3, padding=1), *[nn.Sequential(nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1)) for _ in range(5)]
).to(DEVICE)
for layer in model.modules():
    if isinstance(layer, nn.Conv2d):
        layer.register_full_backward_hook(Probe())
loader = DataLoader(torch.randn(50 * 16, 3, 32, 32), batch_size=16)
optimizer = torch.optim.Adam(model.parameters())
# %% train
for x in loader:
    model(x.to(DEVICE)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
