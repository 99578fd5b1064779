"""Marks and windows that are written out by hand, against a GPU whose timeline is given."""

import math
from typing import NamedTuple

import pytest

from nbgpudiag.measure.timing.aggregate import SPAN_SLOTS, Aggregator
from nbgpudiag.measure.timing.cuda_events import Stamp
from nbgpudiag.measure.timing.phase_tracker import (
    AFTER_BACKWARD,
    AFTER_FORWARD,
    INFERRED,
    Invocation,
    Mark,
    RepeatedCalls,
)
from nbgpudiag.measure.timing.window import Anchor, StepWindow, Timing


class Moment(NamedTuple):
    state: str
    host_ms: float
    gpu_ms: float  # when the GPU reached the event that was recorded then
    call: Invocation | None = None
    repeats: tuple[RepeatedCalls, ...] = ()


class GivenEvents:
    """Each stamp's event is simply the time at which it happened."""

    def read(self, stamp, recorded_at):
        return stamp.event


def timing(moments):
    marks = [
        Mark(m.state, m.host_ms / 1000, m.host_ms / 1000, Stamp(m.gpu_ms / 1000, False), m.call, m.repeats)
        for m in moments
    ]
    return Timing(marks, GivenEvents(), math.inf)


def aggregate(*moments, untimed_host_ms=()):
    """One window: some untimed steps, and then one with these marks."""
    window = StepWindow()
    window.extend("training", [8] * len(untimed_host_ms), [ms / 1000 for ms in untimed_host_ms])
    window.timings[window.rows] = timing(moments)
    window.append("training", True, 8, (moments[-1].host_ms - moments[0].host_ms) / 1000)
    aggregator = Aggregator(origin=0.0)
    aggregator.add(window, mark_cost_s=0.0)
    return aggregator


def phases_ms(aggregator):
    return {phase: round(1000 * values[0], 3) for phase, values in aggregator.steps.phases.items() if values[0]}


def test_a_phase_lasts_as_long_as_its_kernels_and_not_as_long_as_their_launch():
    aggregator = aggregate(
        Moment("forward", 0, 0),
        Moment("backward", 1, 10),
        Moment("optimizer", 2, 30),
        Moment("other", 3, 35),
    )
    assert phases_ms(aggregator) == {"forward": 10, "backward": 20, "optimizer": 5}


def test_loading_that_the_queued_kernels_hide_costs_nothing():
    aggregator = aggregate(
        Moment("forward", 0, 0),
        Moment("data", 1, 20),
        Moment("forward", 16, 20),
        Moment("other", 17, 40),
    )
    assert phases_ms(aggregator) == {"forward": 40}


def test_loading_costs_the_time_by_which_it_outlasts_the_queued_kernels():
    aggregator = aggregate(Moment("forward", 0, 0), Moment("data", 1, 20), Moment("other", 50, 50))

    (span,) = aggregator.spans()
    assert phases_ms(aggregator) == {"forward": 20, "data": 30}
    assert span.busy == pytest.approx({"forward": 0.020, "data": 0.0})


def test_a_wait_for_the_gpu_belongs_to_the_kernels_and_is_noted_as_blocked():
    item = Invocation(None, "item")
    aggregator = aggregate(Moment("forward", 0, 0), Moment("sync", 1, 20, item), Moment("other", 20.5, 20.5))

    (call,) = aggregator.calls()
    assert phases_ms(aggregator) == {"forward": 20, "sync": 0.5}
    assert call.blocked_s == pytest.approx(0.019)


@pytest.mark.parametrize(
    ("waits_ms", "expected"), [(0, {"sync": 101, "other": 50}), (0.9, {"sync": 10.1, "other": 140.9})]
)
def test_calls_that_left_no_marks_are_split_off_as_the_marked_one_was(waits_ms, expected):
    """101 calls of 1 ms each. The first one shows for how long each waits for kernels."""
    item = Invocation(None, "item")
    further = RepeatedCalls("sync", item, after_mark=0, count=100, timed_s=[0.0005, 0.0015, *[0.001] * 8])
    aggregator = aggregate(
        Moment("other", 0, 0),
        Moment("sync", 0, waits_ms, item),
        Moment("other", 1, 1, repeats=(further,)),
        Moment("other", 151, 151),
    )

    (call,) = aggregator.calls()
    assert phases_ms(aggregator) == pytest.approx(expected, abs=0.01)
    assert (call.count, call.host_s, call.blocked_s) == pytest.approx((101, 0.101, 0.101 * waits_ms))


def test_one_slow_call_is_not_multiplied_and_the_users_wait_beside_many_calls_stays_theirs():
    calls = RepeatedCalls("sync", Invocation(None, "item"), after_mark=0, count=200, timed_s=[0.005, 1e-5, 1e-5])
    aggregator = aggregate(
        Moment(AFTER_FORWARD, 0, 0, repeats=(calls,)), Moment("backward", 100, 100), Moment("other", 101, 101)
    )
    assert phases_ms(aggregator) == pytest.approx({"sync": 6.99, "other": 93.01, "backward": 1})


def test_the_gpu_is_busy_through_repeated_module_calls_whose_reads_wait_for_it():
    item = Invocation(None, "item")
    further = RepeatedCalls("sync", item, after_mark=0, count=100, timed_s=[0.0006])
    aggregator = aggregate(
        Moment("sync", 0, 0.6, item), Moment(INFERRED, 0.6, 0.6, repeats=(further,)), Moment("other", 90.6, 90.6)
    )
    (span,) = aggregator.spans()
    assert span.busy["forward"] == pytest.approx(0.09)


@pytest.mark.parametrize(
    ("gap", "gap_ms", "following", "expected"),
    [
        pytest.param(AFTER_FORWARD, 0.2, "backward", {"forward": 0.2, "backward": 1}, id="the loss"),
        pytest.param(AFTER_BACKWARD, 0.2, "optimizer", {"optimizer": 1.2}, id="clipping"),
        pytest.param(AFTER_FORWARD, 30, "backward", {"other": 30, "backward": 1}, id="the user's own code"),
    ],
)
def test_a_gap_takes_its_phase_from_what_follows_unless_the_gpu_stands_idle(gap, gap_ms, following, expected):
    end_ms = gap_ms + 1
    aggregator = aggregate(Moment(gap, 0, 0), Moment(following, gap_ms, gap_ms), Moment("other", end_ms, end_ms))
    assert phases_ms(aggregator) == expected


def test_untimed_steps_are_stretched_to_the_gpus_time_and_take_the_timed_steps_phases():
    aggregator = aggregate(Moment("forward", 4, 40), Moment("other", 5, 50), untimed_host_ms=[1, 1, 2])

    (span,) = aggregator.spans()
    assert list(aggregator.steps.seconds) == pytest.approx([0.010, 0.010, 0.020, 0.010])
    assert list(aggregator.steps.timed) == [3]
    assert (span.steps, span.samples) == (4, 32)
    assert span.sampled == pytest.approx({"forward": 0.040})


@pytest.mark.parametrize(
    ("reached_ms", "expected_ms"),
    [(40, [20, 20, 5, 5]), (4, [1, 1, 24, 24])],
    ids=["the GPU was behind", "it was idle"],
)
def test_an_anchor_divides_untimed_steps_between_their_stages(reached_ms, expected_ms):
    window = StepWindow(ends_at=0.050)
    window.extend("training", [8, 8], [0.001, 0.001])
    window.anchors[1] = Anchor(Stamp(reached_ms / 1000, False), GivenEvents(), recorded_at=0.004, host_end=0.002)
    window.extend("evaluation", [8, 8], [0.024, 0.024])
    aggregator = Aggregator(origin=0.0)
    aggregator.add(window, mark_cost_s=0.0)

    assert [1000 * seconds for seconds in aggregator.steps.seconds] == pytest.approx(expected_ms)


def test_a_long_run_keeps_its_totals_in_a_bounded_number_of_spans():
    aggregator = Aggregator(origin=0.0)
    for _ in range(5000):
        window = StepWindow()
        window.extend("training", [8, 8], [0.5, 0.5])
        aggregator.add(window, mark_cost_s=0.0)

    spans = aggregator.spans()
    assert SPAN_SLOTS / 2 <= len(spans) <= SPAN_SLOTS
    assert sum(span.steps for span in spans) == 10_000
    assert sum(span.seconds for span in spans) == pytest.approx(5000)


def test_work_on_results_that_are_read_back_is_not_part_of_the_next_forward_pass():
    read = Invocation(None, "item")
    aggregator = aggregate(
        Moment("forward", 0, 0),
        Moment(AFTER_FORWARD, 1, 1),
        Moment("sync", 1.5, 1.5, read),
        Moment(AFTER_FORWARD, 1.6, 1.6),
        Moment("sync", 2.1, 2.1, read),
        Moment("forward", 2.2, 2.2),
        Moment("other", 3.2, 3.2),
    )
    assert phases_ms(aggregator) == {"forward": 2, "sync": 0.2, "other": 1}


def test_a_long_window_shows_how_its_pace_changed():
    window = StepWindow(memory=(100, 200))
    window.extend("training", [8] * 40, [0.02] * 20 + [0.04] * 20)
    aggregator = Aggregator(origin=0.0)
    aggregator.add(window, mark_cost_s=0.0)

    spans = aggregator.spans()
    assert [span.seconds / span.steps for span in spans] == pytest.approx([0.02, 0.02, 0.04, 0.04])
    assert [span.gpu_bytes for span in spans] == [None, None, None, 100]


def test_an_environment_step_after_an_action_is_not_part_of_the_next_forward_pass():
    aggregator = aggregate(Moment(AFTER_FORWARD, 0, 0), Moment("forward", 0.5, 0.5), Moment("other", 1.5, 1.5))
    assert phases_ms(aggregator) == {"forward": 1, "other": 0.5}
