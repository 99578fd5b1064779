"""Mixed precision that is already in use is seen, however it was turned on, and is not advised again."""

import pytest
import torch
from torch import nn

import nbgpudiag

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def layers():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))


class AutocastInside(nn.Module):
    """As Accelerate prepares a model: autocast wraps `forward`, whose result is converted back."""

    def __init__(self):
        super().__init__()
        self.layers = layers()

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.layers(x).float()


class OneHalfLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()
        self.head = nn.Linear(1, 1, dtype=torch.bfloat16)

    def forward(self, x):
        return self.head(self.layers(x).bfloat16())


def profile_loop(model, x, trains=True):
    with nbgpudiag.profile() as session, torch.set_grad_enabled(trains):
        for _ in range(4):
            loss = model(x).float().square().mean()
            if trains:
                loss.backward()
    return session.run


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("make", "expected"), [(AutocastInside, True), (OneHalfLayer, False), (layers, False)])
def test_a_model_counts_as_half_precision_if_most_of_its_arithmetic_is(device, make, expected):
    run = profile_loop(make().to(device), torch.ones(4, 8, device=device))
    assert run.record.model.autocast is expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("trains", [True, False])
def test_half_precision_weights_need_no_autocast(device, trains):
    x = torch.ones(4, 8, device=device, dtype=torch.bfloat16)
    run = profile_loop(layers().to(device, torch.bfloat16), x, trains)
    assert run.record.model.autocast


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("in_evaluation", "in_training", "expected"),
    [(torch.bfloat16, torch.float32, False), (torch.float32, torch.bfloat16, True)],
    ids=["evaluation", "training"],
)
def test_only_half_precision_autocast_around_training_counts(in_evaluation, in_training, expected):
    model = layers().cuda()
    x = torch.ones(4, 8, device="cuda")
    with nbgpudiag.profile() as session:
        for _ in range(3):
            with torch.no_grad(), torch.autocast("cuda", in_evaluation):
                model(x)
            with torch.autocast("cuda", in_training):
                loss = model(x).float().mean()
            loss.backward()
    assert session.run.record.model.autocast is expected
