"""Loops whose kernels take a set time. The truth is what the loop itself measures, so a busy host shifts both."""

import time
from functools import cache, wraps

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import nbgpudiag

pytestmark = pytest.mark.gpu
FORWARD_S, BACKWARD_S, LOADING_S = 0.006, 0.012, 0.008


@cache
def cycles_per_s():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(50_000_000)  # so that the card is at full speed, and has a backlog
    start.record()
    torch.cuda._sleep(50_000_000)
    end.record()
    end.synchronize()
    return 50_000_000 / (start.elapsed_time(end) / 1000)


class Work(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        torch.cuda._sleep(int(FORWARD_S * cycles_per_s()))
        return x.sum()

    @staticmethod
    def backward(_, gradient):
        torch.cuda._sleep(int(BACKWARD_S * cycles_per_s()))
        return gradient.expand(1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1, device="cuda"))

    def forward(self, _):
        return Work.apply(self.weight)


class Slow:
    def __init__(self, steps, seconds):
        self.steps, self.seconds = steps, seconds

    def __len__(self):
        return self.steps

    def __getitem__(self, _):
        time.sleep(self.seconds)
        return "row"


def train(item, steps=80, loading_s=LOADING_S, after=lambda number: None):
    model, rows = Model(), Slow(steps, loading_s)
    model(None).backward()
    torch.cuda.synchronize()
    fetching_s = 0.0  # the DataLoader's own work counts too, and takes longer on a slow machine
    with nbgpudiag.profile() as session:
        asked_at = time.perf_counter()
        for number, batch in enumerate(DataLoader(rows)):
            fetching_s += time.perf_counter() - asked_at
            loss = model(batch)
            loss.backward()
            if item:
                loss.item()
            after(number)
            asked_at = time.perf_counter()
    return session.run, fetching_s


def check(run, **seconds):
    shares, steps = run.phases.share, len(run.steps)
    truth = {"forward": steps * FORWARD_S, "backward": steps * BACKWARD_S, "sync": 0, **seconds}
    assert {name: shares[name] for name in truth} == {
        name: pytest.approx(value / run.wall_s, abs=0.03) for name, value in truth.items()
    }
    assert run.gpu_utilization == pytest.approx(steps * (FORWARD_S + BACKWARD_S) / run.wall_s, abs=0.05)


def retried(test):
    """The loop's truth holds only if the host was not taken away from it for long."""

    @wraps(test)
    def attempts(*args, **kwargs):
        for left in (2, 1, 0):
            try:
                return test(*args, **kwargs)
            except AssertionError:
                if not left:
                    raise
        return None

    return attempts


@retried
def test_loading_behind_kernels_is_free():
    run, _ = train(item=False)
    check(run, data=0)
    assert run.findings[0].id == "gpu-bound"
    assert run.throughput == pytest.approx(1 / (FORWARD_S + BACKWARD_S), rel=0.05)


@retried
def test_item_exposes_loading_and_is_not_charged_for_kernels():
    run, loading_s = train(item=True)
    check(run, data=loading_s)
    assert [finding.id for finding in run.findings] == ["slow-loading", "sync-stall"]


@retried
def test_item_that_only_waits_for_work_is_innocent():
    run, _ = train(item=True, loading_s=0)
    assert [finding.id for finding in run.findings] == ["gpu-bound"]


@retried
def test_a_rare_pause_is_counted_once():
    run, _ = train(item=True, steps=120, loading_s=0, after=lambda number: number == 97 and time.sleep(0.8))
    assert run.phases.seconds["other"] == pytest.approx(0.8, abs=0.03 * run.wall_s)
    assert run.phases.seconds["backward"] == pytest.approx(120 * BACKWARD_S, abs=0.03 * run.wall_s)
    assert "time.sleep(0.8)" in run.findings[0].location.source


@pytest.mark.simulator
@pytest.mark.parametrize("fault", ["mig", "missing", "lost"])
@retried
def test_without_nvml_the_events_give_an_estimate(fault, monkeypatch):
    monkeypatch.setenv("SIMGPU_NVML", fault)
    run, loading_s = train(item=True, steps=40)
    check(run, data=loading_s)
    assert run.record.utilization_estimated
    assert run.gpu.utilization.isna().all()
    assert any("estimated" in note for note in run.record.notes)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("variables", "first"),
    [
        ({"SIMGPU_NVML": "hot"}, "throttled"),
        ({"SIMGPU_NVML": "host-pids"}, "gpu-bound"),
        ({"SIMGPU_NEIGHBOUR_PERCENT": "50"}, "shared-gpu"),
        ({"SIMGPU_NEIGHBOUR_PERCENT": "50", "SIMGPU_NVML": "host-pids"}, "shared-gpu"),
        ({"SIMGPU_NEIGHBOUR_PERCENT": "0.1"}, "gpu-bound"),
        ({"SIMGPU_NEIGHBOUR_PERCENT": "0.1", "SIMGPU_NVML": "host-pids"}, "gpu-bound"),
    ],
)
def test_odd_cards(variables, first, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert train(item=False, steps=50, loading_s=0)[0].findings[0].id == first


@pytest.mark.simulator
def test_nothing_waits_for_the_gpu_inside_the_loop(simgpu_total):
    counts = []
    train(item=False, steps=40, after=lambda _: counts.append(simgpu_total("syncs")))
    assert len(set(counts)) == 1


def test_the_model_is_not_blamed_for_kernels_outside_it():
    run, _ = train(item=True, steps=30, loading_s=0, after=lambda _: torch.cuda._sleep(int(0.05 * cycles_per_s())))
    first = run.findings[0]
    assert (first.id, first.location, first.command) == ("gpu-bound", None, None)
    assert "outside the model" in first.advice


def test_utilization_holds_when_a_step_takes_a_round_second():
    model, cycles = Model(), int(0.2 * cycles_per_s())
    with nbgpudiag.profile() as session:
        began = time.perf_counter()
        for second in range(1, 11):
            torch.cuda._sleep(cycles)
            model(None).backward()
            time.sleep(max(0, began + second - time.perf_counter()))
    assert session.run.gpu_utilization == pytest.approx(0.2 + FORWARD_S + BACKWARD_S, abs=0.05)
