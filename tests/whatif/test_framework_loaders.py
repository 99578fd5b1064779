"""Changes reach the loaders that fastai, Keras and skorch make, and a button that cannot work is disabled."""

import ctypes

import pytest
from fingerprints import traceless

from nbgpudiag.whatif import obstacles

pytestmark = [pytest.mark.frameworks, pytest.mark.usefixtures("quick")]

FASTAI = """
    from fastai.basics import Callback, DataLoaders, Learner, MSELossFlat
    import fastai.callback.schedule
    class Rows:
        def __init__(self, count):
            self.count = count
        def __len__(self):
            return self.count
        def __getitem__(self, index):
            return data[index % 96][0], torch.tensor([float(torch.utils.data.get_worker_info() is not None)])
    loaders = DataLoaders.from_dsets(Rows(192), Rows(8), bs=4, num_workers=WORKERS, device=DEVICE)
    learn = Learner(loaders, model, loss_func=MSELossFlat())
"""
KERAS = """
    import keras
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x, y = (tensor.repeat(2, 1).numpy() for tensor in data.tensors)
"""
SKORCH = """
    import skorch
    net = skorch.NeuralNetRegressor(model, max_epochs=2, batch_size=4, device=DEVICE, train_split=None)
    x, y = (tensor.repeat(2, 1).numpy() for tensor in data.tensors)
"""
PROGRAMS = {
    "fastai": (FASTAI.replace("WORKERS", "0"), "learn.fit_one_cycle(2)"),
    "fastai with a worker": (FASTAI.replace("WORKERS", "1"), "learn.fit_one_cycle(2)"),
    "Keras": (KERAS, "model.fit(x, y, batch_size=4, epochs=2, verbose=0)"),
    "skorch": (SKORCH, "net.fit(x, y)"),
}


@pytest.fixture(autouse=True)
def keras_on_pytorch(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_TORCH_DEVICE", "cpu")  # its losses use a kernel that the simulated GPU cannot build


@pytest.mark.parametrize(("changes", "batch"), [({"batch_size": 8}, (8, False)), ({"num_workers": 1}, (4, True))])
@pytest.mark.parametrize("where", ["setup", "cell"])
def test_a_change_reaches_fastais_training_batches(notebook, where, changes, batch):
    seen = []
    notebook.variables["see"] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(seen.append)  # it has no copy
    making = FASTAI.replace("WORKERS", "0")
    notebook.run(making if where == "setup" else "")
    training = """
    class Watch(Callback):
        def before_batch(self):
            if self.training:
                see((len(self.y), bool(self.y[0])))
    learn.fit_one_cycle(1, cbs=Watch())
    """
    notebook.profile(making * (where == "cell") + training)
    assert notebook["run"].what_if(**changes).speedup
    assert set(seen) == {(4, False), batch}
    assert (notebook["loaders"].train.bs, notebook["loaders"].train.fake_l.num_workers) == (4, 0)


@pytest.mark.places("process")
def test_fastais_loader_is_described_and_changed_in_a_process(notebook, place):
    setup, training = PROGRAMS["fastai"]
    notebook.run(setup)
    loader = notebook.profile(training).record.loaders[0]
    assert (loader.dataset, loader.batch_size, loader.length) == ("Rows", 4, 48)
    assert traceless(notebook, batch_size=8, num_workers=1).label == "batch 4 → 8, workers 0 → 1"


@pytest.mark.gpu
@pytest.mark.parametrize("program", PROGRAMS)
def test_no_enabled_button_is_refused(notebook, program):
    setup, training = PROGRAMS[program]
    notebook.run(setup)
    run = notebook.profile(training)
    enabled = [offer for offer in run.offers() if not offer.refusal]
    assert "Larger batch" in [offer.name for offer in enabled]
    results = [run.what_if(**offer.changes) for offer in enabled]
    assert [result for result in results if result.verdict in ("refused", "failed")] == []


def test_fastai_has_no_persistent_workers(notebook):
    setup, training = PROGRAMS["fastai with a worker"]
    notebook.run(setup)
    assert notebook.profile(training).what_if(persistent_workers=True).reason == obstacles.FIXED_WORKERS


def test_the_buttons_say_that_fastais_loader_over_a_stream_cannot_be_changed(notebook):
    run = notebook.loop("""
        from fastai.data.load import DataLoader as FastLoader
        loader = FastLoader(data, bs=4, indexed=False)
    """)
    refusals = {offer.name: offer.refusal for offer in run.offers()}
    assert [refusals[name] for name in ("More workers", "Larger batch", "No loading")] == [obstacles.UNCHANGEABLE] * 3


@pytest.mark.parametrize(
    ("program", "changes", "argument"),
    [
        ("fastai", {"batch_size": 8}, "bs=8, num_workers=0"),
        ("Keras", {"batch_size": 8}, "model.fit(x, y, batch_size=8,"),
        ("skorch", {"num_workers": 1}, "train_split=None, iterator_train__num_workers=1)"),
    ],
    ids=["fastai", "Keras", "skorch"],
)
def test_the_code_to_keep_uses_the_frameworks_argument(notebook, decisive, program, changes, argument):
    setup, training = PROGRAMS[program]
    notebook.run(setup)
    assert argument in notebook.profile(training).what_if(**changes).code
