"""The first losses of a what-if's two sides. These run on the CPU, since the simulated GPU computes nothing."""

import pytest

from nbgpudiag.present.what_ifs import describe_outcome
from nbgpudiag.whatif import experiment, tuning
from nbgpudiag.whatif.same_results import Agreement

LOOP = """
for x, y in loader:
    prediction = model(x)
    loss = (prediction - y).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
SQUARE = "(prediction - y).square().mean()"

pytestmark = pytest.mark.usefixtures("quick")


def test_a_change_to_the_loader_agrees_despite_shuffling_and_dropout(notebook):
    result = notebook.profile(LOOP).what_if(pin_memory=False, num_workers=1)

    assert result.same_results is True
    assert "The loss agrees on the first" in result.reason


def test_the_same_sum_in_another_order_agrees(notebook):
    result = notebook.profile(LOOP).what_if(edit={SQUARE: "((prediction - y) ** 2).flip(0).sum() / len(y)"})

    assert result.same_results is True
    assert result.reason.startswith("The loss agrees on the first 6 steps.")


@pytest.mark.parametrize(
    ("edit", "step"),
    [({SQUARE: "(prediction - y).abs().mean()"}, 1), ({"optimizer.step()": "optimizer.step(); optimizer.step()"}, 2)],
    ids=["another loss", "another update"],
)
def test_a_change_of_the_results_is_warned_of(notebook, edit, step):
    notebook.run("optimizer = torch.optim.SGD(model.parameters(), lr=0.05)")

    result = notebook.profile(LOOP).what_if(edit=edit)

    assert result.same_results is False
    assert result.reason.startswith(f"Warning: the results differ. At step {step} the loss is")
    assert describe_outcome(result).endswith(", with other results")


def test_a_nan_is_warned_of_even_if_the_batches_change(notebook):
    cell = LOOP.replace(SQUARE, f"{SQUARE} * torch.tensor(5.0 - len(y)).sqrt()")

    result = notebook.profile(cell).what_if(batch_size=8)

    assert result.same_results is False
    assert "NaN or infinite at step 1" in result.reason


def test_a_loss_that_was_nan_already_is_not_blamed_on_the_change(notebook):
    result = notebook.profile(LOOP.replace(SQUARE, f"{SQUARE} * torch.nan")).what_if(num_workers=1)

    assert result.same_results is None
    assert "even without the change" in result.reason


def test_other_batches_are_not_compared(notebook):
    result = notebook.profile(LOOP).what_if(batch_size=8)

    assert result.same_results is None
    assert "The loss" not in result.reason


def test_random_transforms_in_workers_are_not_taken_for_a_fault(notebook):
    notebook.run("""
        class Noisy(TensorDataset):
            def __getitem__(self, index):
                x, y = super().__getitem__(index)
                return x + torch.randn(4), y

        loader = DataLoader(Noisy(*data.tensors), batch_size=4)
    """)

    result = notebook.profile(LOOP).what_if(num_workers=1)

    assert result.same_results is None
    assert "other random numbers" in result.reason


def test_noise_that_no_seed_fixes_is_not_taken_for_a_fault(notebook):
    cell = LOOP.replace(SQUARE, f"{SQUARE} + 0.01 * np.random.default_rng().random()")

    result = notebook.profile(cell).what_if(edit={"model(x)": "model(x + 0)"})

    assert result.same_results is True
    assert "two unchanged reruns differ by" in result.reason


def test_the_scaling_of_a_grad_scaler_is_no_difference(notebook):
    notebook.run("scaler = torch.amp.GradScaler('cpu', init_scale=4.0)")
    run = notebook.profile(LOOP + "    scaler\n")

    update = "scaler.step(optimizer); scaler.update()"
    result = run.what_if(edit={"loss.backward()": "scaler.scale(loss).backward()", "optimizer.step()": update})

    assert result.same_results is True


@pytest.mark.gpu
@pytest.mark.simulator
def test_losses_of_zero_are_no_evidence(notebook):
    result = notebook.loop().what_if(pin_memory=True)

    assert result.speedup is not None
    assert result.same_results is None


@pytest.mark.gpu
@pytest.mark.places("process")
def test_every_rerun_draws_the_same_random_numbers_on_the_gpu(notebook, monkeypatch):
    states = []

    def compare_results(runner, base, before, changes, after):
        states.extend([step.random_state for step in trial.losses[:2]] for trial in before + after)
        return Agreement()

    monkeypatch.setattr(experiment, "compare_results", compare_results)

    notebook.loop().what_if(tf32=True)

    baseline, changed = states
    assert baseline == changed
    assert len(set(baseline)) == 2


@pytest.fixture
def tunes_prefetching(notebook, monkeypatch, decisive):
    """Tune tries one setting, which counts as faster."""
    prefetching = next(change for change in tuning.ALL if change.key == "prefetch_factor")
    monkeypatch.setattr(type(prefetching), "candidates", lambda *_: [4])
    monkeypatch.setattr(tuning, "ALL", [prefetching])
    monkeypatch.setattr(tuning, "WORTHWHILE", 0)
    monkeypatch.setattr(tuning, "HOPELESS", (0,))
    notebook.run("loader = DataLoader(data, batch_size=4, num_workers=1)")


def test_tune_keeps_a_setting_with_the_same_results(notebook, tunes_prefetching):
    result = notebook.profile(LOOP).tune(seconds=600)

    assert result.changes["prefetch_factor"] == 4
    assert result.same_results is True


def test_tune_leaves_out_a_setting_that_alters_them(notebook, tunes_prefetching):
    result = notebook.profile(LOOP.replace(SQUARE, f"{SQUARE} * loader.prefetch_factor")).tune(seconds=600)

    assert result.changes == {}
    assert "Left out, since it alters the results: prefetch" in result.reason
