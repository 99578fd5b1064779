"""The stack sampler's schedule and tally on a fake clock, and the corrections that are made to its result."""

import pickle
import sys

import pytest

from nbgpudiag.measure.sampling import sampler as sampler_module
from nbgpudiag.measure.sampling.call_time import attribute_to_calls
from nbgpudiag.measure.sampling.sampler import SampledTime, Sampler, Spot, add_tally, interval_s
from nbgpudiag.record.model import Call, LineSample, Location
from nbgpudiag.record.vocabulary import Activity

FIRST = Spot(("cell", 1), "other", Activity.OWN_WORK, loading=False)
SECOND = Spot(("cell", 2), "data", Activity.READ, loading=True)
START_S = 1000.0  # a clock's zero is arbitrary


class FakeProgram:
    """A thread that runs at given spots, with the clocks and the timer of the sampler that watches it."""

    def __init__(self):
        self.now_s = START_S
        self.cpu_s = 0.0
        self.spot = None
        self.tick_at = None
        self.delays_s = []
        self.waits = []  # what each stack sample was told
        self.errors = []
        self.sampler = Sampler(
            self.classify,
            self.errors.append,
            clock=lambda: self.now_s,
            cpu_clock=lambda: self.cpu_s,
            make_timer=self.make_timer,
        )
        self.sampler._random.seed(0)
        self.sampler.resume()

    def make_timer(self, handler):
        self.handler = handler
        return self

    def tick_in(self, seconds):
        self.delays_s.append(seconds)
        self.tick_at = self.now_s + seconds

    def classify(self, frame, waited):
        self.waits.append(waited)
        if isinstance(self.spot, Exception):
            raise self.spot
        return self.spot

    def advance_to(self, moment_s, cpu_share):
        self.cpu_s += cpu_share * (moment_s - self.now_s)
        self.now_s = moment_s

    def tick(self):
        self.tick_at = None
        self.handler(0, sys._getframe())

    def run_python(self, spot, seconds, cpu_share=1.0):
        """Ticks are handled when they are due."""
        self.spot = spot
        end_s = self.now_s + seconds
        while self.tick_at is not None and self.tick_at <= end_s:
            self.advance_to(self.tick_at, cpu_share)
            self.tick()
        self.advance_to(end_s, cpu_share)

    def run_c(self, spot, seconds):
        """A tick is handled only when the call returns."""
        self.spot = spot
        self.advance_to(self.now_s + seconds, cpu_share=1.0)
        if self.tick_at <= self.now_s:
            self.tick()


@pytest.fixture
def program():
    return FakeProgram()


def test_the_interval_grows_to_a_limit():
    assert [interval_s(age_s) for age_s in (0, 2, 60)] == pytest.approx([0.008, 0.038, 0.1])
    assert [interval_s(age_s, cost_s=0.0003) for age_s in (0, 2, 60)] == pytest.approx([0.02, 0.038, 0.2])


def test_ticks_are_spread_at_random_around_the_interval(program):
    program.run_python(FIRST, 10)
    program.delays_s.clear()
    program.run_python(FIRST, 100)
    assert 0.05 <= min(program.delays_s) < 0.055
    assert 0.145 < max(program.delays_s) <= 0.15
    assert len(program.delays_s) == pytest.approx(1000, rel=0.05)


def test_the_tally_holds_all_time_up_to_the_last_tick(program):
    program.run_python(FIRST, 10)
    program.run_python(FIRST, program.tick_at - program.now_s + 1e-6)
    assert program.sampler.tally[FIRST].seconds == pytest.approx(program.now_s - START_S, abs=1e-5)


def test_a_loop_with_the_period_of_the_interval_is_sampled_evenly(program):
    for _ in range(5000):
        program.run_python(FIRST, 0.025)
        program.run_python(SECOND, 0.075)
    assert program.sampler.tally[FIRST].seconds == pytest.approx(125, rel=0.1)


def test_a_call_into_c_does_not_take_the_time_of_the_python_code_before_it(program):
    for _ in range(5000):
        program.run_python(FIRST, 0.04)  # shorter than any interval after the first seconds
        program.run_c(SECOND, 0.2)
    assert program.sampler.tally[FIRST].seconds == pytest.approx(200, rel=0.1)
    assert program.sampler.tally[SECOND].seconds == pytest.approx(1000, rel=0.02)


def test_a_tick_that_is_nearly_due_leaves_the_handler_time_to_return(program):
    for _ in range(2000):
        program.run_c(FIRST, 0.2)
    assert min(program.delays_s) == sampler_module.MIN_DELAY_S


@pytest.mark.parametrize(("cpu_share", "waited"), [(1.0, False), (0.6, False), (0.4, True), (0.0, True)])
def test_cpu_time_tells_computing_from_waiting(program, cpu_share, waited):
    program.run_python(FIRST, 1, cpu_share)
    time = program.sampler.tally[FIRST]
    assert time.cpu_s == pytest.approx(cpu_share * time.seconds)
    assert set(program.waits) == {waited}


def test_each_spot_knows_when_its_time_was_spent(program):
    program.run_python(FIRST, 10)
    program.run_python(SECOND, 10)
    assert program.sampler.tally[FIRST].mean_time_s == pytest.approx(5, abs=0.15)
    assert program.sampler.tally[SECOND].mean_time_s == pytest.approx(15, abs=0.15)


def test_a_resting_sampler_requests_no_tick_and_its_rest_is_not_counted(program):
    program.sampler.resting = True
    program.run_python(FIRST, 50)
    assert program.tick_at is None
    program.sampler.resume()
    program.run_python(SECOND, 2)
    assert list(program.sampler.tally) == [SECOND]
    assert 2 - 0.15 <= program.sampler.tally[SECOND].seconds <= 2


def test_a_stack_sample_without_a_spot_is_dropped(program):
    program.run_python(None, 1)
    assert program.waits
    assert program.sampler.tally == {}


def test_an_error_in_a_tick_is_reported_and_not_raised(program):
    fault = RuntimeError("planted fault")
    program.run_c(fault, 1)
    assert program.errors == [fault]


def test_a_stack_sample_from_another_thread_stands_for_the_time_since_the_previous_one(program):
    program.spot = FIRST
    program.advance_to(START_S + 0.5, cpu_share=1.0)
    program.sampler.take(None)
    assert program.sampler.tally == {FIRST: SampledTime(seconds=0.5, cpu_s=0.0, weighted_at=0.5 * 0.25)}


def test_adding_to_a_copy_of_a_tally_leaves_the_original_alone():
    original = {FIRST: SampledTime(1, 1, 1)}
    total = original.copy()
    add_tally(total, {FIRST: SampledTime(1, 2, 3), SECOND: SampledTime(4, 5, 6)})
    assert total == {FIRST: SampledTime(2, 3, 4), SECOND: SampledTime(4, 5, 6)}
    assert original == {FIRST: SampledTime(1, 1, 1)}


def test_a_tally_can_be_sent_from_a_worker():
    tally = {SECOND: SampledTime(1, 2, 3)}
    assert pickle.loads(pickle.dumps(tally)) == tally


@pytest.mark.parametrize(
    ("call_s", "expected"),
    [
        (0.5, {"other": 10, "sync": 1}),  # the stack samples already show that much
        (3, {"other": 8, "sync": 3}),
        (9, {"sync": 11}),  # the rest is within the noise
    ],
)
def test_a_measured_call_takes_its_part_of_the_line(call_s, expected):
    line = Location("Cell 1", 3, "total += loss.item()")
    entries = [LineSample(line, "training", "other", "", 10), LineSample(line, "training", "sync", "", 1)]
    call = Call(line, "sync", "item", count=100, host_s=call_s, blocked_s=0)
    seconds = {}
    for entry in attribute_to_calls(entries, (call,)):
        seconds[entry.phase] = seconds.get(entry.phase, 0) + entry.seconds
    assert seconds == pytest.approx(expected)
