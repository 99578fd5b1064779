"""What a result says where the cell's first training steps are not all of its loop."""

from dataclasses import replace

import pytest
from made_up_runs import COMPUTING

from nbgpudiag.record.model import Span, TrainedModel
from nbgpudiag.record.results import Finding, Report
from nbgpudiag.whatif import experiment, offers
from nbgpudiag.whatif.changes import predict
from nbgpudiag.whatif.interval import Estimate
from nbgpudiag.whatif.whole_loop import evaluation_share, first_model_steps

TRAINING = COMPUTING.spans[0]
EVALUATION = Span("evaluation", 10.0, TRAINING.seconds, 100, 3200, {"forward": TRAINING.seconds})
AT_THE_END = replace(COMPUTING, spans=(TRAINING, EVALUATION))
BETWEEN_EPOCHS = replace(COMPUTING, spans=(TRAINING, EVALUATION, replace(TRAINING, start_s=20.0)))


def sweep(*steps_s, steps=50):
    models = (TrainedModel("Net", 1, 0.0, 1.0, steps, 40 * step_s, 40) for step_s in steps_s)
    return replace(COMPUTING, models=tuple(models))


def test_only_evaluation_that_recurs_is_part_of_the_loop():
    assert evaluation_share(AT_THE_END) == 0
    assert evaluation_share(BETWEEN_EPOCHS) == pytest.approx(1 / 3)


def test_a_prediction_counts_evaluation_as_unchanged():
    without = replace(BETWEEN_EPOCHS, spans=BETWEEN_EPOCHS.spans[::2])
    in_training = predict(without, {"num_workers": 4})

    assert in_training > 2
    assert predict(BETWEEN_EPOCHS, {"num_workers": 4}) == pytest.approx(3 / (1 + 2 / in_training), rel=0.02)


def test_a_result_counts_evaluation_as_unchanged(notebook, quick, monkeypatch):
    monkeypatch.setattr(experiment, "_estimate", lambda rounds: Estimate(4.0, 3.0, 5.0, 3))
    run = notebook.profile("""
        for _ in range(2):
            for x, y in loader:
                step(x, y)
            with torch.no_grad():
                for _ in range(10):
                    model(x)
                    time.sleep(0.01)
    """)
    share = evaluation_share(run.record)

    result = run.what_if(batch_size=8)

    assert share > 0.1
    assert result.speedup == pytest.approx(1 / (share + (1 - share) / 4))
    assert result.low < result.speedup < result.high < 5
    assert "Training steps alone run 4.0× as fast" in result.reason
    assert result.before.phases["evaluation"] == pytest.approx(share * sum(result.before.phases.values()))


@pytest.mark.parametrize(
    ("record", "steps"),
    [(sweep(0.01, 0.02), 50), (sweep(0.01, 0.0105), None), (sweep(0.01, 0.02, steps=5), None), (COMPUTING, None)],
    ids=["unlike", "folds", "too short", "one model"],
)
def test_reruns_of_unlike_models_end_with_the_first(record, steps):
    assert first_model_steps(record) == steps


def test_the_result_of_a_sweep_is_for_its_first_model(notebook, quick, monkeypatch):
    monkeypatch.setattr("nbgpudiag.whatif.trials.WINDOW_S", 60)
    run = notebook.profile("""
        for pause_s in (0.001, 0.03):
            model = nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for x, y in loader:
                step(x, y)
                time.sleep(pause_s)
    """)

    result = run.what_if(edit={"step(x, y)\n        time": "step(x, y + 0)\n        time"})

    assert "the first of your 2 models" in result.reason
    assert result.before.throughput > 4 / 0.03


@pytest.mark.parametrize(
    ("ids", "up_front"), [(("slow-loading", "slowdown"), True), (("slowdown", "slow-loading"), False)]
)
def test_a_finding_below_a_slowdown_has_no_button_up_front(ids, up_front):
    report = Report(COMPUTING, tuple(Finding(kind, "", "", "") for kind in ids))

    assert any(offer.primary for offer in offers.offers(report, None)) == up_front
