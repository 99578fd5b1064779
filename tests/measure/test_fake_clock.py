"""A real loop under a real recorder, on a clock that only the loop moves. So every figure has one right value."""

import math
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from nbgpudiag.measure.hooks.detail import DetailProbes
from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.measure.timing import bursts
from nbgpudiag.measure.timing.clock import Clock
from nbgpudiag.record.totals import whole

BATCH = 2


class FakeTime:
    """`compute` and `wait` pass time, with and without using the CPU."""

    def __init__(self):
        self.seconds = 1000.0
        self.cpu_s = 0.0
        self.reading_s = 1e-9  # no two readings of a real clock are equal either

    def now(self):
        self.seconds += self.reading_s
        return self.seconds

    def wait(self, seconds):
        self.seconds += seconds

    def compute(self, seconds):
        self.seconds += seconds
        self.cpu_s += seconds

    def recorder(self, **options):
        return Recorder(clock=Clock(self.now, lambda: self.cpu_s), **options)


@dataclass
class Costs:
    """Seconds a step, by phase."""

    data: float = 0.004
    forward: float = 0.001
    backward: float = 0.002
    optimizer: float = 0.0005
    other: float = 0.0025

    @property
    def step_s(self):
        return sum(vars(self).values())


class Rows(Dataset):
    def __init__(self, steps, on_batch):
        self.steps = steps
        self.on_batch = on_batch

    def __len__(self):
        return self.steps * BATCH

    def __getitem__(self, index):
        if index % BATCH == 0:
            self.on_batch(index // BATCH)
        return torch.ones(3)


def train(time, costs, steps, extra_wait_s=lambda step: 0.0, before_forward=lambda: None):
    model = torch.nn.Linear(3, 1)
    model.register_forward_pre_hook(lambda *_: before_forward())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    model.register_forward_hook(lambda *_: time.compute(costs.forward))
    model.weight.register_hook(lambda _: time.compute(costs.backward))
    optimizer.register_step_post_hook(lambda *_: time.compute(costs.optimizer))
    rows = Rows(steps, lambda step: time.wait(costs.data + extra_wait_s(step)))
    for x in DataLoader(rows, BATCH):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
        time.wait(costs.other)


@pytest.fixture
def time(monkeypatch):
    monkeypatch.setattr(DetailProbes, "switches_left", math.inf)
    monkeypatch.setattr(bursts, "random", SimpleNamespace(Random=lambda: Random(0)))
    return FakeTime()


def test_a_step_lasts_from_one_fetch_to_the_next(time):
    costs = Costs()
    with time.recorder() as recorder:
        train(time, costs, 600, extra_wait_s=lambda step: 0.001 * (step % 5))

    expected = [costs.step_s + 0.001 * (step % 5) for step in range(600)]
    assert list(recorder.record.steps.seconds) == pytest.approx(expected, abs=1e-5)
    assert recorder.measurement.dispatcher.fast_path.steps > 300


def test_each_timed_step_has_its_exact_phases(time):
    costs = Costs()
    with time.recorder() as recorder:
        train(time, costs, 300)

    steps = recorder.record.steps
    assert len(steps.timed) > bursts.FIRST_STEPS
    for phase, seconds in vars(costs).items():
        assert list(steps.phases[phase]) == pytest.approx([seconds] * len(steps.timed), abs=1e-5), phase


def test_the_timed_steps_are_scaled_up_to_the_whole_run(time):
    costs = Costs()
    with time.recorder() as recorder:
        time.wait(2.0)
        train(time, costs, 1000)
        time.wait(3.0)

    record = recorder.record
    expected = {phase: 1000 * seconds for phase, seconds in vars(costs).items()}
    expected["other"] += 5.0
    assert len(record.steps.timed) < 200
    assert record.wall_s == pytest.approx(15.0, abs=1e-3)
    assert {phase: whole(record).phases[phase] for phase in expected} == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("slow_step", [5, 200, 501, 777])
def test_one_long_wait_is_counted_once_whether_or_not_its_step_is_timed(time, slow_step):
    costs = Costs()
    with time.recorder() as recorder:
        train(time, costs, 1000, extra_wait_s=lambda step: 4.0 if step == slow_step else 0.0)

    assert whole(recorder.record).phases["data"] == pytest.approx(1000 * costs.data + 4.0, abs=0.05)


@pytest.mark.parametrize("seconds", [0.2, 4.0], ids=["a step among others", "the step that it ends in"])
@pytest.mark.parametrize("place", ["fetch", "forward"])
def test_a_pause_on_the_fast_path_is_not_spread_over_the_phases(time, place, seconds):
    costs = Costs()
    paused = []

    def pause_once(*_):
        fast_path = recorder.measurement.dispatcher.fast_path
        if fast_path.active and len(fast_path._ends) == 3 and fast_path.steps > 200 and not paused:
            paused.append(place)
            time.wait(seconds)
        return 0.0

    with time.recorder() as recorder:
        if place == "fetch":
            train(time, costs, 1000, extra_wait_s=pause_once)
        else:
            train(time, costs, 1000, before_forward=lambda: pause_once() or None)

    phases = whole(recorder.record).phases
    assert paused
    assert phases["data"] == pytest.approx(1000 * costs.data + (seconds if place == "fetch" else 0), abs=0.02)
    assert phases["backward"] == pytest.approx(1000 * costs.backward, abs=0.02)


def test_long_steps_are_all_timed(time):
    with time.recorder() as recorder:
        train(time, Costs(data=0.2), 60)

    assert list(recorder.record.steps.timed) == list(range(60))


def test_bursts_come_often_enough_for_the_panel_and_at_uneven_intervals(time):
    costs = Costs()
    with time.recorder() as recorder:
        train(time, costs, 3000)

    timed = recorder.record.steps.timed
    gaps = [later - earlier for earlier, later in pairwise(timed) if later - earlier > 1]
    assert max(gaps) * costs.step_s <= bursts.MAX_WINDOW_S + 2 * costs.step_s
    assert len(set(gaps[len(gaps) // 2 :])) > 3
    assert len(timed) < 3000 / 4


def test_steps_that_are_costly_to_time_are_timed_rarely_and_the_record_still_moves(time):
    """Each reading of the clock takes 0.2 ms here, so the probes make a timed step half as long again."""
    time.reading_s = 0.0002
    behind_s = []

    def look():
        recorded_s = sum(span.seconds for span in recorder.measurement.bursts.aggregator.spans())
        behind_s.append(time.seconds - recorder.measurement.origin - recorded_s)

    with time.recorder() as recorder:
        train(time, Costs(), 3000, before_forward=look)

    assert len(recorder.record.steps.seconds) == 3000
    assert bursts.BURST_STEPS <= len(recorder.record.steps.timed) <= 40
    assert max(behind_s) < bursts.MAX_WINDOW_S + 0.2


def test_many_calls_of_a_module_are_one_forward_pass_and_the_code_after_them_is_not(time):
    cell = torch.nn.Linear(3, 3)
    cell.register_forward_hook(lambda *_: time.compute(0.0001))
    with time.recorder() as recorder:
        for x in DataLoader(torch.ones(10, 3), BATCH):
            for _ in range(300):
                x = cell(x)
            time.wait(0.05)
            x.sum().backward()

    steps = recorder.record.steps
    assert list(steps.phases["forward"]) == pytest.approx([0.03] * 5, abs=1e-4)
    assert list(steps.phases["other"]) == pytest.approx([0.05] * 5, abs=1e-4)
    assert recorder.measurement.tracker.marks_made < 5 * 50


@pytest.mark.parametrize("switches", [math.inf, 1])
def test_bursts_that_begin_and_end_inside_a_closure_keep_the_phases_apart(time, monkeypatch, switches):
    monkeypatch.setattr(DetailProbes, "switches_left", switches)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with time.recorder() as recorder:
        for x in DataLoader(torch.ones(1200, 3), BATCH):
            optimizer.step(lambda x=x: model(x).sum().backward())
            time.wait(0.01)

    assert recorder.measurement.dispatcher.fast_path.steps > 300
    assert whole(recorder.record).phases["other"] == pytest.approx(6.0, abs=0.05)


def test_the_time_limit_ends_the_loop_after_the_step_that_reaches_it(time):
    costs = Costs()
    with time.recorder(seconds=3.005) as recorder:
        train(time, costs, 1000)

    assert recorder.record.outcome == "stopped"
    assert len(recorder.record.steps.seconds) == 301
