"""Models that train one after another are told apart, and modules that train together are not."""

import copy
import gc
import math
import weakref

import pytest
import torch
from kernel_loops import KERNELS_S, Model
from torch import nn
from torch.utils.data import DataLoader
from under_load import wait_until

import nbgpudiag
from nbgpudiag.measure.hooks.detail import DetailProbes
from nbgpudiag.measure.steps import sweep
from nbgpudiag.measure.timing import bursts
from nbgpudiag.present import text
from nbgpudiag.present.sections.trained_models import MAX_ROWS

STEPS = 24
WIDTHS = [2, 3, 4, 5]


@pytest.fixture(params=[0, 1000], ids=["timed", "fast path"])
def _either_path(request, monkeypatch):
    monkeypatch.setattr(DetailProbes, "switches_left", math.inf)
    monkeypatch.setattr(bursts.Bursts, "_steps_to_skip", lambda *_: request.param)


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for batch in batches:
        model(batch).sum().backward()
        optimizer.step()


def tensors(steps=STEPS):
    return torch.zeros(steps, 8, 4)


def loader():
    return DataLoader(torch.zeros(STEPS * 8, 4), 8)


def sweep_over(widths, batches=tensors):
    with nbgpudiag.profile() as session:
        for width in widths:
            train(nn.Linear(4, width), batches())  # each is freed first, so the next may get its address
    return session.run


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize("batches", [tensors, loader])
def test_each_model_of_a_sweep_has_its_figures(batches):
    run = sweep_over(WIDTHS, batches)
    models = run.models
    assert models.parameters.tolist() == [5 * width for width in WIDTHS]
    assert models.steps.tolist() == [STEPS] * len(WIDTHS)
    assert set(models.name) == {"Linear"}
    assert set(models.batch_size) == {8}
    assert models.start_s.is_monotonic_increasing
    assert models.throughput.tolist() == pytest.approx((8 / models.step_s).tolist())
    assert models.seconds.sum() <= run.wall_s


@pytest.mark.usefixtures("_either_path")
def test_folds_with_their_evaluation():
    with nbgpudiag.profile() as session:
        for _ in range(3):
            model = nn.Linear(4, 2)
            train(model, tensors())
            with torch.no_grad():
                model.eval()(torch.zeros(30, 4))
    steps = session.run.steps
    assert session.run.models.steps.tolist() == [STEPS] * 3
    assert steps.samples.tolist() == ([8] * STEPS + [30]) * 3


@pytest.mark.gpu
@pytest.mark.slow
def test_work_that_is_still_queued_stays_with_its_model(monkeypatch):
    monkeypatch.setattr(bursts.Bursts, "_steps_to_skip", lambda *_: 8)
    lengths = range(10, 22)  # so that in one of them a burst begins with the last step
    with nbgpudiag.profile() as session:
        for steps in lengths:
            train(Model(), tensors(steps))
            torch.cuda.synchronize()
    models = session.run.models
    assert models.steps.tolist() == list(lengths)
    assert (models.seconds > 0.75 * KERNELS_S * models.steps).all()


def test_new_heads_on_a_frozen_body_are_a_sweep():
    body = nn.Linear(4, 4).requires_grad_(False)
    with nbgpudiag.profile() as session:
        for width in WIDTHS:
            train(nn.Linear(4, width), map(body, loader()))
    assert session.run.models.parameters.tolist() == [5 * width for width in WIDTHS]


def take_turns(steps):
    generator = nn.Linear(4, 2)
    critic = nn.Linear(4, 3)
    for _ in range(3):
        train(critic, tensors(steps))
        train(generator, tensors(steps))


def adapt_copies(_):
    model = nn.Linear(4, 3)
    for _ in range(20):
        train(copy.deepcopy(model), tensors(3))


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize(("loop", "steps"), [(take_turns, 1), (take_turns, STEPS), (adapt_copies, None)])
def test_modules_that_train_together_are_one_model(loop, steps):
    with nbgpudiag.profile() as session:
        loop(steps)
    assert session.run.models.parameters.tolist() == [15]
    assert "one after another" not in session.run.to_html()


def test_the_report_and_the_saved_run_list_the_models(tmp_path):
    run = sweep_over(WIDTHS)
    assert "<details><summary>Models</summary>" in run.to_html()
    assert "4 models were trained" in text.render(run.report).replace("\xa0", " ")
    assert nbgpudiag.load(run.save(tmp_path / "run.json")).models.equals(run.models)


def test_a_long_sweep_has_a_bounded_record_and_report(monkeypatch):
    monkeypatch.setattr(sweep, "MAX_MODELS", 15)
    run = sweep_over(range(1, 21), lambda: tensors(10))
    assert run.models["count"].tolist() == [1] * 14 + [6]
    assert run.models.steps.sum() == 200
    assert text.render(run.report).count("Linear  ") == MAX_ROWS


def test_measuring_keeps_no_model_alive():
    with nbgpudiag.profile():
        model = nn.Linear(4, 2)
        train(model, tensors())
        reference = weakref.ref(model)
        del model
        wait_until(lambda: reference() is None, meanwhile=gc.collect)  # a glance under way may hold `train`'s frame


def reset_layer(layer):
    if isinstance(layer, nn.Linear):
        layer.reset_parameters()


def initialize(layer):
    if isinstance(layer, nn.Linear):
        nn.init.xavier_uniform_(layer.weight)


def body_and_head():
    return nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 1))


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize("batches", [tensors, loader])
@pytest.mark.parametrize(
    ("before_fold", "models"),
    [
        (lambda model, _: model.apply(reset_layer), 3),
        (lambda model, _: model.apply(initialize), 3),
        (lambda model, _: [layer.reset_parameters() for layer in model], 3),
        (lambda model, state: model.load_state_dict(state), 3),
        (lambda model, _: model.apply(lambda layer: layer.requires_grad_()), 1),
        (lambda model, _: model[1].reset_parameters(), 1),
        (lambda *_: None, 1),
    ],
    ids=["apply a reset", "apply an init", "reset each layer", "load", "unfreeze", "new head", "only an optimizer"],
)
def test_a_module_with_new_weights_and_a_new_optimizer_is_a_new_model(before_fold, models, batches):
    model = body_and_head()
    state = copy.deepcopy(model.state_dict())
    with nbgpudiag.profile() as session:
        for _ in range(3):
            before_fold(model, state)
            train(model, batches())
    assert session.run.models.steps.tolist() == [3 * STEPS // models] * models


@pytest.mark.usefixtures("_either_path")
def test_a_second_stage_from_the_best_weights_is_the_same_model():
    model = body_and_head()
    with nbgpudiag.profile() as session:
        train(model, tensors())
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        train(model, tensors())
    assert session.run.models.steps.tolist() == [2 * STEPS]
