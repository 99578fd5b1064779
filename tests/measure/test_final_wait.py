"""A wait for the GPU after the last step is the steps' time, and is counted once."""

import pytest
import torch
from kernel_loops import Model

import nbgpudiag
from nbgpudiag.measure.timing.bursts import Bursts


@pytest.mark.gpu
def test_the_spans_add_up_to_the_run_when_the_wait_is_not_timed(monkeypatch):
    monkeypatch.setattr(Bursts, "_steps_to_skip", lambda self, *_: 1000 if self._timed_steps["training"] > 2 else 0)
    model = Model()
    with nbgpudiag.profile() as session:
        for _ in range(20):
            loss = model(torch.zeros(1))
            loss.backward()
        loss.item()

    assert session.run.phases.seconds.sum() == pytest.approx(session.run.wall_s, rel=0.1)
