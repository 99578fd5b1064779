"""Which steps of a rerun are timed, on a fake clock."""

import pytest
import torch

from nbgpudiag.whatif import timing
from nbgpudiag.whatif.loader_overrides import Loaders

STEP_S = 0.01
COMPILE_S = 3.0


@pytest.mark.slow
@pytest.mark.parametrize(("times_compiles", "longest_s"), [(False, STEP_S), (True, STEP_S + COMPILE_S)])
def test_a_compile_for_one_shorter_batch_is_not_timed_unless_the_loop_keeps_compiling(
    monkeypatch, times_compiles, longest_s
):
    now_s = 0.0
    monkeypatch.setattr(timing, "perf_counter", lambda: now_s)
    pace = timing.Pace(window_s=600, most_s=600, step_s=STEP_S, warm_up_s=0.05, times_compiles=times_compiles)
    timer = timing.StepTimer(pace, Loaders(None), None, lambda steps: None)

    def slow_backend(graph, inputs):
        nonlocal now_s
        now_s += COMPILE_S
        return graph.forward

    forward = torch.compile(lambda x: x * 2, backend=slow_backend, dynamic=False)
    try:
        for rows in [8] * 20 + [3] + [8] * 20:
            forward(torch.ones(rows))
            now_s += STEP_S
            timer(True, rows)
    finally:
        torch.compiler.reset()

    blocks = timer.steady()
    assert len(blocks) >= 30
    assert max(block.seconds for block in blocks) == pytest.approx(longest_s)


def test_compiles_in_the_first_steps_use_up_neither_the_warm_up_nor_the_window(monkeypatch):
    now_s = 0.0
    latest = None
    monkeypatch.setattr(timing, "perf_counter", lambda: now_s)
    monkeypatch.setattr(timing.dynamo, "latest_compile", lambda: latest)
    pace = timing.Pace(window_s=0.2, most_s=1, step_s=STEP_S, warm_up_s=0)
    timer = timing.StepTimer(pace, Loaders(None), None, lambda steps: None)
    with pytest.raises(timing.Halt):
        for step in range(40):
            if step < 2:
                latest = object()
                now_s += COMPILE_S
            now_s += STEP_S
            timer(True, 8)
    blocks = timer.steady()
    assert len(blocks) >= 20 and max(block.seconds for block in blocks) == pytest.approx(STEP_S)
    assert timer.first_s == pytest.approx(2 * COMPILE_S, abs=0.05)


@pytest.mark.parametrize("steps", [60, 80, 79, 500])
def test_an_edit_that_saves_every_so_often_is_timed_over_whole_periods(monkeypatch, steps):
    now_s = 0.0
    monkeypatch.setattr(timing, "perf_counter", lambda: now_s)
    pace = timing.Pace(window_s=600, most_s=600, step_s=0.001, warm_up_s=0.05, period_steps=40)
    timer = timing.StepTimer(pace, Loaders(None), None, lambda steps: None)
    for step in range(steps):
        now_s += 0.001 + 0.04 * ((step + 1) % 40 == 0)
        timer(True, 8)
    blocks = timer.steady()
    assert sum(block.seconds for block in blocks) / sum(block.steps for block in blocks) == pytest.approx(0.002)
