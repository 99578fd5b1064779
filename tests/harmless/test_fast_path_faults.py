"""On the fast path as on the full one, our errors become a note, a Halt ends the loop, and limits still hold."""

import contextlib
import itertools
import math
import sys
import time

import pytest
import torch
from torch.utils.data import DataLoader

from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.measure.steps import fast_path
from nbgpudiag.measure.timing.clock import Clock
from nbgpudiag.runtime.halt import Halt

MAX_STEPS = 20_000  # the fast path begins within some dozens


def fail(*_):
    raise RuntimeError("planted fault")


class Loop:
    def __init__(self, with_loader):
        self.model = torch.nn.Linear(4, 1)
        rows = torch.randn(2 * MAX_STEPS, 4)
        self.batches = DataLoader(rows, 2) if with_loader else itertools.repeat(rows[:2], MAX_STEPS)
        self.steps = 0

    def step(self, x):
        self.model(x).sum().backward()
        self.steps += 1


@pytest.fixture(params=[True, False], ids=["loader", "no loader"])
def loop(request, monkeypatch):
    monkeypatch.setattr("nbgpudiag.measure.hooks.detail.DetailProbes.switches_left", math.inf)
    # A busy machine would else make bursts so long, or so frequent, that the fast path never began.
    monkeypatch.setattr("nbgpudiag.measure.timing.bursts.Bursts._steps_to_skip", lambda *_: 50)
    return Loop(request.param)


def on_fast_path():
    return Recorder.active().measurement.dispatcher.fast_path.active


def train_until_a_probe_fails(loop, recorder):
    for x in loop.batches:
        loop.step(x)
        if not recorder.measurement.dispatcher.armed:
            return


def test_on_step_raises(loop):
    with Recorder(on_step=lambda *_: on_fast_path() and fail()) as recorder:
        train_until_a_probe_fails(loop, recorder)
    assert recorder.record.outcome == "finished"
    assert "planted fault" in " ".join(recorder.record.notes)


@pytest.mark.parametrize("good_calls", range(4))
def test_any_reading_of_the_clock_raises(loop, good_calls):
    calls = itertools.count()

    def now():
        read_on_fast_path = sys._getframe(1).f_globals is vars(fast_path)
        if read_on_fast_path and next(calls) == good_calls:
            fail()
        return time.perf_counter()

    with Recorder(clock=Clock(now, time.thread_time)) as recorder:
        train_until_a_probe_fails(loop, recorder)
    assert recorder.record.outcome == "finished"
    assert "planted fault" in " ".join(recorder.record.notes)


@pytest.mark.parametrize("fast", [True, False], ids=["fast path", "full path"])
def test_a_halt_from_on_step_cannot_be_swallowed(loop, fast):
    halted_after = []

    def on_step(*_):
        if on_fast_path() == fast and not halted_after:
            halted_after.append(loop.steps)
            raise Halt

    with Recorder(on_step=on_step) as recorder:
        for x in loop.batches:
            with contextlib.suppress(BaseException):
                loop.step(x)
    assert halted_after == [loop.steps]
    assert recorder.record.outcome == "stopped"


def test_steps_holds_after_a_probe_has_failed(loop):
    with Recorder(steps=20, on_step=lambda *_: loop.steps == 5 and fail()) as recorder:
        for x in loop.batches:
            loop.step(x)
    assert loop.steps == 20
    assert "planted fault" in " ".join(recorder.record.notes)


def test_stop_holds_after_a_probe_has_failed(loop):
    with Recorder(on_step=fail) as recorder:
        for x in loop.batches:
            loop.step(x)
            if loop.steps == 10:
                recorder.stop("Stopped.")
    assert loop.steps == 10
    assert recorder.record.outcome == "stopped"
