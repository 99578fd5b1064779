"""A loop is called healthy only on evidence, on made-up records."""

from dataclasses import replace

import pytest

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.record.model import Call, Gpu, LineSample, Loader, Location, Model, Reading, Record, Span


def record(device, compute_s, lines_s=(), data_s=0.0, activity=""):
    """A loop whose computation keeps its device busy. `lines_s` are the seconds of its other lines."""
    compute = {"forward": compute_s / 3, "backward": 2 * compute_s / 3}
    phases = {**compute, "other": sum(lines_s), "data": data_s}
    seconds = sum(phases.values())
    samples = [
        LineSample(Location("Cell 1", number, f"work_{number}()"), "training", "other", activity, line_s, line_s)
        for number, line_s in enumerate(lines_s, 1)
    ]
    return Record(
        seconds,
        spans=(Span("training", 0.0, seconds, steps=100, samples=3200, sampled=phases, busy=compute),),
        samples=tuple(samples),
        loaders=(Loader("Rows", 32, 0, training=True, batches=100, wait_s=data_s),),
        model=Model(device),
        utilization_estimated=True,
    )


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_time_that_is_spread_over_many_small_lines_is_unexplained(device):
    (finding,) = diagnose(record(device, compute_s=2.0, lines_s=[0.25] * 29 + [0.3, 0.45]))

    assert finding.id == "unexplained"
    assert "20 %" in finding.title.replace("\xa0", " ")
    assert "other 80" in finding.evidence
    assert finding.location.source == "work_31()"
    assert finding.share == pytest.approx(0.8)


def test_time_inside_a_framework_is_unexplained():
    (finding,) = diagnose(record("cuda:0", compute_s=2.0, lines_s=[8.0], activity="lightning"))
    assert finding.id == "unexplained"


@pytest.mark.parametrize(("device", "expected"), [("cpu", "cpu-bound"), ("cuda:0", "gpu-bound")])
def test_one_minor_cause_leaves_a_loop_healthy(device, expected):
    findings = diagnose(record(device, compute_s=8.8, lines_s=[1.2]))
    assert [finding.id for finding in findings] == [expected]


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_minor_causes_that_add_up_to_a_noticeable_gain_are_reported_together(device):
    findings = diagnose(record(device, compute_s=7.7, lines_s=[1.2], data_s=1.1))
    assert [finding.id for finding in findings] == ["host-code", "slow-loading"]


@pytest.mark.parametrize(
    ("compute_s", "small_lines", "expected"),
    [(7.0, 4, ["host-code"]), (2.2, 20, ["unexplained", "host-code"])],
)
def test_a_minor_cause_leads_only_if_it_explains_most_of_the_lost_time(compute_s, small_lines, expected):
    findings = diagnose(record("cuda:0", compute_s, lines_s=[1.8] + [0.3] * small_lines))
    assert [finding.id for finding in findings] == expected


@pytest.mark.parametrize(
    ("evaluated", "checkpoints_s", "expected"),
    [(2900, [1.4], {"host-code", "evaluation"}), (2900, [], {"gpu-bound"}), (800, [1.4], {"gpu-bound"})],
    ids=["both", "only the evaluation", "a usual split"],
)
def test_frequent_evaluation_adds_up_with_a_minor_cause(evaluated, checkpoints_s, expected):
    training = record("cuda:0", compute_s=6.4, lines_s=checkpoints_s)
    forward = {"forward": 2.2 * evaluated / 2900}
    evaluation = Span("evaluation", training.wall_s, forward["forward"], 90, evaluated, sampled=forward, busy=forward)
    loaders = (*training.loaders, Loader("Rows", 32, 0, batches=90, passes=5))
    made_up = replace(training, spans=(*training.spans, evaluation), loaders=loaders)
    assert {finding.id for finding in diagnose(made_up)} == expected


@pytest.mark.parametrize(("is_rare", "expected"), [(True, False), (False, True)])
def test_a_rare_pause_is_not_blamed_on_reading_the_loss(is_rare, expected):
    made_up = record("cuda:0", compute_s=7.0, lines_s=[3.0])
    (span,) = made_up.spans
    if is_rare:
        span = replace(span, sampled=span.busy, stalls={"other": 3.0})
    item = Call(Location("Cell 1", 9, "loss.item()"), "sync", "item", 100, host_s=6.0, blocked_s=6.0)
    findings = diagnose(replace(made_up, spans=(span,), calls=(item,)))
    assert ("sync-stall" in [finding.id for finding in findings]) == expected


def with_nvml(made_up, utilization):
    """`utilization` gives NVML's reading at each time."""
    times = [tick / 5 for tick in range(1, round(5 * made_up.wall_s) + 1)]
    readings = tuple(Reading(time_s, 0.2, 0, utilization(time_s)) for time_s in times)
    return replace(made_up, cards=(Gpu(0, "GPU"),), readings=readings, utilization_estimated=False)


def test_a_phase_that_only_ends_with_a_backlog_is_not_healthy():
    slow_python = LineSample(Location("Cell 1", 3, "plan()"), "training", "forward", "", 2.9, 2.9)
    made_up = replace(record("cuda:0", compute_s=9.0), samples=(slow_python,))
    made_up = with_nvml(made_up, lambda _: 0.68)
    context = Context(made_up)
    assert context.busy == pytest.approx(0.68)
    assert context.compute_idle_s == pytest.approx(0.32 * 9.0)
    assert context.training.idle_s("backward") == 0
    assert diagnose(made_up)[0].id != "gpu-bound"


@pytest.mark.parametrize(
    ("seconds", "utilization"),
    [(9.0, lambda _: 0.93), (9.0, lambda _: 0.0), (1.2, lambda _: 0.4), (2.4, lambda time_s: float(time_s > 1.3))],
    ids=["a small gap", "always zero", "a short run", "a long period"],
)
def test_doubtful_readings_accuse_no_loop(seconds, utilization):
    made_up = with_nvml(record("cuda:0", compute_s=seconds), utilization)
    assert [finding.id for finding in diagnose(made_up)] == ["gpu-bound"]


@pytest.mark.parametrize(
    ("utilization", "operands", "busy"),
    [(0.2, "host", 0.4), (0.2, "training", 1.0), (0.6, "host", 1.0), (0.0, "host", 1.0)],
    ids=["both signs", "no work on the CPU", "a narrow gap", "always zero"],
)
def test_in_a_short_loop_nvml_and_the_stack_samples_must_agree(utilization, operands, busy):
    hook = LineSample(Location("Cell 1", 3, "solve(a)"), "training", "backward", "numpy", 0.3, operands=operands)
    made_up = replace(record("cuda:0", compute_s=0.5), samples=(hook,), gpu_utilization=utilization)
    assert Context(with_nvml(made_up, lambda _: utilization)).busy == pytest.approx(busy)


def test_an_idle_warm_up_between_steady_steps_is_not_charged_to_them():
    first = record("cuda:0", compute_s=4.0)
    spans = (*first.spans, Span("warm-up", 4.0, 6.0, steps=1), replace(first.spans[0], start_s=10.0))
    made_up = with_nvml(replace(first, wall_s=14.0, spans=spans), lambda time_s: float(not 4 < time_s <= 10))
    assert Context(made_up).busy == pytest.approx(1.0)
