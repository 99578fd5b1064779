"""The models of `benchmarks.layers`, as workloads, with what is known about each."""

WORKLOAD = """# %% expect
{{}}
# %% setup
import time, torch
from torch import nn
device = "{device}"
{setup}
model, x = model.to(device), x.to(device)
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
# %% train
for _ in range({steps}):
    optimizer.zero_grad()
    model(x).float().mean().backward()
    optimizer.step()
"""

# Each layer's forward and backward time. `_sleep` counts a real GPU's cycles, so its rate is measured first.
KNOWN_MS = {"0": (12, 3), "2": (1, 8), "3.0": (4, 4), "3": (6, 10)}
KNOWN_COSTS = """
def spend(ms):
    if device == "cuda":
        return torch.cuda._sleep(int(ms * cycles_per_ms))
    until = time.perf_counter() + ms / 1000
    while time.perf_counter() < until:
        pass

def time_cycles(cycles):
    began, ended = torch.cuda.Event(True), torch.cuda.Event(True)
    torch.cuda._sleep(cycles), began.record(), torch.cuda._sleep(cycles), ended.record(), ended.synchronize()
    return began.elapsed_time(ended)

cycles_per_ms = 10**8 / time_cycles(10**8) if device == "cuda" else None

class Spend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward_ms, backward_ms):
        spend(forward_ms)
        ctx.backward_ms = backward_ms
        return x

    @staticmethod
    def backward(ctx, gradient):
        spend(ctx.backward_ms)
        return gradient, None, None

class Costly(nn.Module):
    def __init__(self, *ms):
        super().__init__()
        self.ms, self.scale = ms, nn.Parameter(torch.ones(8))

    def forward(self, x):
        return Spend.apply(x, *self.ms) * self.scale

model = nn.Sequential(Costly(12, 3), nn.ReLU(inplace=True), Costly(1, 8), nn.Sequential(Costly(4, 4), Costly(2, 6)))
x = torch.randn(4, 8, device=device, requires_grad=True)
"""
RESNET = "from torchvision.models import resnet50\nmodel, x = resnet50(), torch.randn({}, 3, 224, 224)"
TRANSFORMER = """
model = nn.Sequential(*(nn.TransformerEncoderLayer({0}, 8, 4 * {0}, 0.0, batch_first=True) for _ in range(4)))
x = torch.randn({1}, 128, {0}, device=device, requires_grad=True)
"""
ELEMENTWISE = """
class Waves(nn.Module):
    def __init__(self):
        super().__init__()
        self.scales, self.head = nn.Parameter(torch.ones(8, 4096)), nn.Linear(4096, 2)

    def forward(self, x):
        for scale in self.scales:
            x = torch.tanh(x * scale) + x
        return self.head(x)

model, x = Waves(), torch.randn(2048, 4096)
"""
MLP = """
model = nn.Sequential(*(nn.Sequential(nn.Linear({0}, {0}), nn.ReLU()) for _ in range({1})))
x = torch.randn({2}, {0})
"""
# The set-up of each, and its number of steps.
MODELS = {
    "Known costs": (KNOWN_COSTS, 40),
    "ResNet-50": (RESNET.format(16), 24),
    "ResNet-50, batch 4": (RESNET.format(4), 8),
    "Transformer": (TRANSFORMER.format(768, 32), 30),
    "Small transformer": (TRANSFORMER.format(128, 8), 40),
    "1,000 modules": (MLP.format(32, 333, 16), 40),
    "Wide layers": (MLP.format(2048, 6, 2048), 60),
    "Elementwise": (ELEMENTWISE, 60),
}
BY_LAYER = (
    ("ResNet-50", "cuda"),
    ("ResNet-50, batch 4", "cpu"),
    ("Transformer", "cuda"),
    ("Small transformer", "cpu"),
    ("1,000 modules", "cuda"),
    ("1,000 modules", "cpu"),
)
PRECISION = {
    "Wide layers": ("amp", "tf32"),
    "Transformer": ("amp", "tf32"),
    "ResNet-50": ("amp",),
    "Elementwise": ("amp",),
}


def resnet50_multiplications():
    """Of one image: a stem, four stages of bottlenecks and a classifier. Also returns those of the stem alone."""
    stem = 112**2 * 64 * 3 * 7 * 7
    total, channels, side = stem + 2048 * 1000, 64, 56
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            total += side**2 * channels * width
            if block == 0:
                side //= stride
                total += side**2 * channels * 4 * width  # the shortcut
            total += side**2 * (9 * width * width + width * 4 * width)
            channels = 4 * width
    return total, stem


def resnet50_flops(batch):
    total, stem = resnet50_multiplications()
    return 2 * batch * (3 * total - stem)  # the images need no gradient


def transformer_flops(width, batch, length=128, layers=4):
    return 2 * 3 * layers * batch * length * (12 * width**2 + 2 * length * width)


FLOPS_BY_HAND = {
    "ResNet-50": resnet50_flops(16),
    "ResNet-50, batch 4": resnet50_flops(4),
    "Transformer": transformer_flops(768, 32),
    "Small transformer": transformer_flops(128, 8),
    "1,000 modules": 2 * 16 * 32 * 32 * (3 * 333 - 1),
}


def workload(name, device):
    setup, steps = MODELS[name]
    return WORKLOAD.format(device=device, setup=setup, steps=steps)
