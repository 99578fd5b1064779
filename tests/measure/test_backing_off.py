"""Loops whose shape would make measuring costly: the work done is bounded, and the counts stay exact."""

import math

import pytest
import torch
from torch.utils.data import DataLoader

import nbgpudiag
from nbgpudiag.measure.hooks.detail import DetailProbes
from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.measure.steps import repeated_forward
from nbgpudiag.measure.timing import bursts
from nbgpudiag.record.totals import whole


@pytest.fixture(params=[0, 5, 1000], ids=["all timed", "frequent bursts", "fast path"])
def untimed_steps(request, monkeypatch):
    monkeypatch.setattr(DetailProbes, "switches_left", math.inf)
    monkeypatch.setattr(bursts.Bursts, "_steps_to_skip", lambda *_: request.param)
    return request.param


def measured(loop):
    with nbgpudiag.profile() as session:
        measurement = Recorder.active().measurement
        loop()
    assert not [note for note in session.run.record.notes if "Error" in note]
    return session.run, measurement


@pytest.mark.gpu
def test_thousands_of_reads_are_all_counted_by_line_with_few_marks():
    model = torch.nn.Linear(4, 1).cuda()

    def loop():
        for rows in torch.ones(8, 2000, 4, device="cuda"):
            outputs = model(rows)
            for output in outputs.detach():
                output.item()
            loss = outputs.mean()
            loss.backward()
            loss.item()

    run, measurement = measured(loop)
    per_step = {call.location.source: call.count / 6 for call in run.record.calls}  # two steps are warm-up
    assert per_step["output.item()"] == pytest.approx(2000)
    assert per_step["loss.item()"] == pytest.approx(1, abs=0.2)  # the last one follows the last step
    assert measurement.tracker.marks_made < 8 * 50


@pytest.mark.gpu
@pytest.mark.parametrize("reads_each", [False, True])
def test_the_kernels_of_many_quick_calls_count_as_the_forward_pass(reads_each):
    class Token(torch.nn.Module):
        def forward(self, x):
            torch.cuda._sleep(600_000)
            return x

    model = Token()

    @torch.no_grad()
    def loop():
        for prompt in DataLoader(torch.ones(6, 1)):
            x = prompt.cuda()
            for _ in range(100):
                x = model(x)
                if reads_each:
                    x.item()
            x.item()

    run, _ = measured(loop)
    phases = whole(run.record).phases
    assert phases["forward"] > 3 * phases["sync"]


def test_each_token_without_a_loader_is_a_step_of_its_own_size(untimed_steps):
    model = torch.nn.Linear(3, 3)
    critic = torch.nn.Linear(3, 1)
    sizes = [2] * 40 + list(range(1, 41))

    @torch.no_grad()
    def loop():
        for size in sizes:
            critic(model(torch.ones(size, 3)))

    run, measurement = measured(loop)
    assert run.steps.samples.tolist() == sizes
    assert (measurement.dispatcher.fast_path.steps > 60) == (untimed_steps == 1000)


def test_the_batch_after_many_small_calls_gives_the_steps_size(monkeypatch):
    monkeypatch.setattr(repeated_forward, "DENSE_CALLS_S", math.inf)
    model = torch.nn.Linear(8, 1)

    def loop():
        for _ in range(5):
            acted = sum(model(torch.ones(4, 8)).sum() for _ in range(30))
            (acted + model(torch.ones(120, 8)).sum()).backward()

    run, _ = measured(loop)
    assert run.steps.samples.tolist() == [120] * 5


def test_steps_after_leaving_a_loader_of_long_generations_are_counted(untimed_steps):
    model = torch.nn.Linear(3, 3)

    @torch.no_grad()
    def loop():
        for number, x in enumerate(DataLoader(torch.ones(100, 3), 2)):
            for _ in range(40):
                x = model(x)
            if number == 19:
                break
        for _ in range(5):
            model(torch.ones(7, 3))

    run, _ = measured(loop)
    assert run.steps.samples.tolist()[:20] == [2] * 20
    assert run.steps.samples.tolist()[-4:] == [7] * 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_fast_path_goes_on_when_the_probes_can_no_longer_be_taken_off(device, monkeypatch):
    monkeypatch.setattr(DetailProbes, "switches_left", 2)
    monkeypatch.setattr(bursts.Bursts, "_steps_to_skip", lambda *_: 20)
    model = torch.nn.Linear(3, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    before = dict(vars(torch.Tensor))

    def loop():
        for x in DataLoader(torch.ones(1000, 3), 2):
            loss = model(x.to(device)).sum()
            loss.backward()
            optimizer.step()
            loss.item()

    run, measurement = measured(loop)
    assert run.steps.samples.tolist() == [2] * 500
    assert measurement.dispatcher.fast_path.steps > 300
    assert DetailProbes.switches_left == 0
    assert run.steps.dropna().optimizer.tail(10).min() > 0
    assert dict(vars(torch.Tensor)) == before
