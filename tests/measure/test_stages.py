"""Kernels are charged to the stage that queued them, and to the stream that the loop uses."""

import itertools

import pytest
import torch
from kernel_loops import FORWARD_S, KERNELS_S, Model
from torch.utils.data import DataLoader

import nbgpudiag
from nbgpudiag.measure.timing.bursts import Bursts
from nbgpudiag.record.totals import stage_totals

pytestmark = pytest.mark.gpu
SLACK = 0.9  # a real card's clock varies
EPOCHS = 4
STEPS = 14


def without_loader():
    return itertools.repeat(torch.zeros(1), STEPS)


def new_pass():
    return DataLoader(torch.zeros(STEPS, 1))


@pytest.mark.parametrize("batches", [without_loader, new_pass])
@pytest.mark.parametrize("reads_loss", [False, True], ids=["evaluation waits", "the epoch's end waits"])
def test_training_that_runs_ahead_is_not_charged_to_the_evaluation_after_it(batches, reads_loss, monkeypatch):
    """A busy host only adds time, so a lower bound for each stage shows that neither took the other's."""
    monkeypatch.setattr(Bursts, "_steps_to_skip", lambda self, *_: 1000 if self._timed_steps["evaluation"] > 2 else 0)
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with nbgpudiag.profile() as session:
        for _ in range(EPOCHS):
            for x in batches():
                loss = model(x)
                loss.backward()
                optimizer.step()
            if reads_loss:
                loss.item()
            with torch.no_grad():
                for x in batches():
                    model(x).item()

    training = stage_totals(session.run.record, "training")
    evaluation = stage_totals(session.run.record, "evaluation")
    assert len(session.run.record.steps.timed) < EPOCHS * STEPS
    assert training.step_s >= SLACK * KERNELS_S
    assert evaluation.step_s >= SLACK * FORWARD_S


def test_events_follow_the_loop_from_a_warm_up_on_a_side_stream():
    model = Model()
    side_stream = torch.cuda.Stream()
    with nbgpudiag.profile() as session:
        with torch.cuda.stream(side_stream):
            for _ in range(8):
                model(torch.zeros(1)).backward()
        side_stream.synchronize()
        for _ in range(30):
            loss = model(torch.zeros(1))
            loss.backward()
            loss.item()

    assert session.run.steps.query("timed").tail(5)["forward"].median() >= SLACK * FORWARD_S
