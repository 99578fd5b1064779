"""`slowdown` and `memory-growth` on made-up records: sweeps, busy neighbours and allocators that warm up."""

from dataclasses import replace

import pytest

from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.record.model import Loader, Machine, Model, Record, Span, TrainedModel

MB = 2**20
COMPUTE_S = 0.002  # a step


def record(rows, parameters=(100,)):
    """A run with a span for each of `rows`, which are dicts of a step's seconds by phase and of the span's fields."""
    spans = []
    start_s = 0.0
    for row in rows:
        fields = dict(row)
        steps = fields.pop("steps", 20)
        queued = fields.pop("queued", 0.0)
        step = {phase: fields.pop(phase, 0.0) for phase in ("data", "other")}
        step["forward"] = fields.pop("forward", COMPUTE_S)
        phases = {phase: steps * step_s for phase, step_s in step.items()}
        seconds = sum(phases.values())
        fields |= {"cpu_s": seconds * (1 - queued), "queued_s": seconds * queued}
        spans.append(Span("training", start_s, seconds, steps, 32 * steps, phases, **fields))
        start_s += seconds
    models = tuple(TrainedModel("Net", count, 0.0, 1.0, 100) for count in parameters)
    return Record(start_s, spans=tuple(spans), models=models, model=Model("cuda:0"), machine=Machine(torch_threads=2))


def sweep(parameters, row):
    """Each model has eight spans. `row` is given the model's number and the span's."""
    rows = [{"model": model, **row(model, span)} for model in range(len(parameters)) for span in range(8)]
    return record(rows, parameters)


def trends(record):
    return [finding.id for finding in diagnose(record) if finding.id in ("slowdown", "memory-growth")]


GROWING = (100, 200, 300, 400, 500)
ALIKE = (100,) * 5
SWEEPS = {
    "larger models are slower": (GROWING, lambda model, _: {"other": 0.002 * model}, []),
    "larger models take more memory": (GROWING, lambda model, _: {"gpu_bytes": (model + 1) * 100 * MB}, []),
    "costlier settings for one size": (ALIKE, lambda model, _: {"other": 0.002 * model}, []),
    "each fold's model is kept": (ALIKE, lambda model, _: {"gpu_bytes": (model + 1) * 100 * MB}, []),
    "each model slows down": (GROWING, lambda _, span: {"other": 0.001 * span}, ["slowdown"]),
    "each fold slows down anew": (ALIKE, lambda _, span: {"other": 0.001 * span}, ["slowdown"]),
    "folds slow down little by little": (ALIKE, lambda model, span: {"other": 1e-4 * (8 * model + span)}, ["slowdown"]),
    "each model leaks": (GROWING, lambda _, span: {"gpu_bytes": (span + 1) * 20 * MB}, ["memory-growth"]),
    "folds leak little by little": (
        ALIKE,
        lambda model, span: {"gpu_bytes": (8 * model + span + 1) * 2 * MB},
        ["memory-growth"],
    ),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_a_trend_in_a_sweep_must_show_while_one_model_trains(name):
    parameters, row, expected = SWEEPS[name]
    assert trends(sweep(parameters, row)) == expected


@pytest.mark.parametrize(("neighbours", "expected"), [(True, []), (False, ["slowdown"])])
def test_time_spent_queueing_for_a_core_is_no_slowdown(neighbours, expected):
    extra_s = [0.001 * span for span in range(8)]
    rows = [{"other": other_s, "queued": neighbours * other_s / (other_s + COMPUTE_S)} for other_s in extra_s]
    assert trends(record(rows)) == expected


def test_a_real_slowdown_is_found_beside_a_steady_neighbour():
    assert trends(record({"other": 0.001 * span, "queued": 0.5} for span in range(8))) == ["slowdown"]


@pytest.mark.parametrize(("queued", "expected"), [(0.3, []), (0.0, ["slowdown"])])
def test_workers_on_a_crowded_machine_may_fall_behind_without_a_fault(queued, expected):
    made_up = record({"data": 0.001 * span, "queued": queued} for span in range(8))
    assert trends(replace(made_up, loaders=(Loader("Rows", 32, num_workers=2),))) == expected


@pytest.mark.parametrize(
    ("steps", "expected"),
    [([3] * 8, []), ([3, 3, 3, 6, 10, 20, 100, 200], []), ([20] * 8, ["memory-growth"])],
    ids=["a short run", "it levels off", "it goes on"],
)
def test_host_memory_must_keep_growing_after_the_allocator_has_warmed_up(steps, expected):
    rows = [{"steps": count, "host_bytes": (500 + 40 * span) * MB} for span, count in enumerate(steps)]
    assert trends(record(rows)) == expected


@pytest.mark.parametrize(("late_other_s", "expected"), [(0.0055, ["slowdown"]), (0.004, [])])
def test_early_steps_may_have_borrowed_their_phases_from_later_ones(late_other_s, expected):
    """The steps' lengths are exact. Without a rise in the timed steps too, nothing shows which phase grew."""
    made_up = record({"other": 0.001 * span} for span in range(8))
    timed_other_s = [0.004] * 4 + [late_other_s] * 4
    spans = [
        replace(span, sampled={"forward": span.steps * COMPUTE_S, "other": span.steps * other_s})
        for span, other_s in zip(made_up.spans, timed_other_s)
    ]
    assert trends(replace(made_up, spans=tuple(spans))) == expected
