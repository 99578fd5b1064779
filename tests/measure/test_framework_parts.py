"""A stack inside a real framework's `fit()` is given to the right part of its loop.

Each test looks at the stack from a function that the framework calls, so nothing depends on a timer.
"""

import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nbgpudiag.frameworks.parts import STEPS
from nbgpudiag.measure.sampling.framework_parts import find_part

pytestmark = pytest.mark.slow

X, Y = torch.randn(16, 4), torch.randn(16, 1)


class Stacks:
    """The parts that were seen, each as (kind, class, whether it is below the user's line, argument, value)."""

    def __init__(self, monkeypatch):
        self.seen = set()
        self.frameworks = set()
        self._monkeypatch = monkeypatch

    def look(self, frame):
        if part := find_part(frame):
            self.frameworks.add(part.framework)
            self.seen.add((part.kind, part.name, part.below_line, part.argument, part.every))

    def here(self):
        """A stack sample in the caller, which is the user's code."""
        self.look(sys._getframe(1))

    def at_calls_of(self, owner, name):
        """A stack sample in the library's code whenever that calls this function."""
        original = getattr(owner, name)

        def sampled(*args, **kwargs):
            self.look(sys._getframe(1))
            return original(*args, **kwargs)

        self._monkeypatch.setattr(owner, name, sampled)


@pytest.fixture
def stacks(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return Stacks(monkeypatch)


def test_lightning(stacks):
    import lightning
    import torchmetrics
    from lightning.pytorch import callbacks, loggers

    class Ranking(lightning.Callback):
        def on_train_batch_end(self, *_):
            stacks.here()

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.error = nn.Linear(4, 1), torchmetrics.MeanAbsoluteError()

        def training_step(self, batch, _):
            stacks.here()
            output = self.net(batch[0])
            self.log("error", self.error(output, batch[1]))
            return output.mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    stacks.at_calls_of(torch, "save")
    stacks.at_calls_of(torch, "abs")
    stacks.at_calls_of(loggers.CSVLogger, "log_metrics")
    stacks.at_calls_of(callbacks.TQDMProgressBar, "get_metrics")
    stacks.at_calls_of(lightning.pytorch.core.module, "apply_to_collection")
    chosen = [Ranking(), callbacks.ModelCheckpoint(every_n_train_steps=3), callbacks.TQDMProgressBar()]
    trainer = lightning.Trainer(
        max_epochs=1, accelerator="cpu", log_every_n_steps=2, logger=loggers.CSVLogger("logs"), callbacks=chosen
    )
    trainer.fit(Model(), DataLoader(TensorDataset(X, Y), 4))
    assert stacks.frameworks == {"Lightning"}
    assert stacks.seen >= {
        (STEPS, None, False, None, None),
        ("callbacks", "Ranking", False, None, None),
        ("checkpoints", "ModelCheckpoint", True, "every_n_train_steps", 3),
        ("logging", "CSVLogger", True, "log_every_n_steps", 2),
        ("calls of self.log", None, True, None, None),
        ("metrics", "MeanAbsoluteError", True, None, None),
        ("the progress bar", "TQDMProgressBar", True, None, None),
    }


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)

    def forward(self, x, labels=None):
        output = self.net(x)
        return {"loss": output.mean(), "logits": output}


@pytest.mark.parametrize(("strategy", "interval"), [("steps", ("save_steps", 2)), ("epoch", (None, None))])
def test_hugging_face_trainer(stacks, strategy, interval):
    import transformers

    accelerate = pytest.importorskip("accelerate", minversion="1.1")  # an older one empties the cache in another way

    class Sampling(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            stacks.here()

    def score(prediction):
        stacks.here()
        return {}

    stacks.at_calls_of(torch, "save")
    stacks.at_calls_of(transformers.PrinterCallback, "on_log")
    stacks.at_calls_of(transformers.DefaultFlowCallback, "on_step_end")
    stacks.at_calls_of(accelerate.utils.memory, "get_torch_accelerator_backend")
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=4,
        save_strategy=strategy,
        save_steps=0.5,
        logging_steps=3,
        eval_strategy="epoch",
        torch_empty_cache_steps=1,
        disable_tqdm=True,
        report_to=[],
    )
    rows = [{"x": x, "labels": y} for x, y in zip(X, Y)]
    options = {"train_dataset": rows, "eval_dataset": rows, "compute_metrics": score, "callbacks": [Sampling()]}
    try:
        transformers.Trainer(Regressor(), arguments, **options).train()
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert stacks.frameworks == {"Hugging Face Trainer"}
    assert stacks.seen == {
        (STEPS, None, True, None, None),
        ("callbacks", "Sampling", False, None, None),
        ("checkpoints", None, True, *interval),
        ("logging", "PrinterCallback", True, "logging_steps", 3),
        ("metrics", None, False, None, None),
        ("emptying the GPU's cache", None, True, None, None),
    }


def test_accelerate_and_a_loop_of_the_users_own(stacks):
    import accelerate
    import torchmetrics

    stacks.at_calls_of(torch, "save")
    stacks.at_calls_of(torch, "abs")
    try:
        accelerator = accelerate.Accelerator(cpu=True)
        model = accelerator.prepare(nn.Linear(4, 1))
        stacks.here()
        torchmetrics.MeanAbsoluteError()(model(X), Y)
        accelerator.save_state("state")
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert (stacks.frameworks, stacks.seen) == ({"Accelerate"}, {("checkpoints", None, True, None, None)})


@pytest.mark.frameworks
def test_fastai(stacks):
    from fastai.basics import Callback, DataLoaders, Learner, MSELossFlat
    from fastai.callback import progress, tracker
    from fastai.learner import AvgSmoothLoss

    class Sampling(Callback):
        def after_batch(self):
            stacks.here()

    def error(output, target):
        stacks.here()
        return output.mean()

    stacks.at_calls_of(torch, "save")
    stacks.at_calls_of(AvgSmoothLoss, "accumulate")
    stacks.at_calls_of(progress.ProgressCallback, "after_batch")
    stacks.at_calls_of(progress.os, "fsync")
    rows = list(zip(X, Y))
    loaders = DataLoaders.from_dsets(rows, rows, bs=4, num_workers=0, device="cpu")
    chosen = [Sampling(), tracker.SaveModelCallback(every_epoch=2), progress.CSVLogger()]
    Learner(loaders, nn.Linear(4, 1), loss_func=MSELossFlat(), metrics=error, cbs=chosen).fit(1)
    assert stacks.frameworks == {"fastai"}
    assert stacks.seen >= {
        (STEPS, None, True, None, None),
        ("callbacks", "Sampling", False, None, None),
        ("checkpoints", "SaveModelCallback", True, "every_epoch", 2),
        ("metrics", "AvgMetric", False, None, None),
        ("the progress bar", "ProgressCallback", True, None, None),
    }


@pytest.mark.frameworks
def test_keras(stacks, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_TORCH_DEVICE", "cpu")  # its losses use a kernel that the simulated GPU cannot build
    import keras

    class Sampling(keras.callbacks.Callback):
        def on_train_batch_end(self, *_, **__):
            stacks.here()

    stacks.at_calls_of(keras.Model, "save")
    stacks.at_calls_of(keras.metrics.MeanAbsoluteError, "update_state")
    stacks.at_calls_of(keras.callbacks.CSVLogger, "on_epoch_end")
    stacks.at_calls_of(keras.utils.Progbar, "update")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", metrics=[keras.metrics.MeanAbsoluteError()])
    chosen = [Sampling(), keras.callbacks.ModelCheckpoint("a.keras", save_freq=3), keras.callbacks.CSVLogger("log")]
    model.fit(X.numpy(), Y.numpy(), batch_size=4, callbacks=chosen, verbose=1)
    assert stacks.frameworks == {"Keras"}
    assert stacks.seen >= {
        ("callbacks", "Sampling", False, None, None),
        ("checkpoints", "ModelCheckpoint", True, "save_freq", 3),
        ("logging", "CSVLogger", True, None, None),
        ("metrics", None, True, None, None),
        ("the progress bar", "ProgbarLogger", True, None, None),
    }


@pytest.mark.frameworks
def test_skorch(stacks):
    import skorch
    from skorch import callbacks

    class Sampling(callbacks.Callback):
        def on_batch_end(self, *_, **__):
            stacks.here()

    def score(net, x, y):
        stacks.here()
        return 0.0

    stacks.at_calls_of(torch, "save")
    stacks.at_calls_of(callbacks.PrintLog, "table")
    chosen = [
        Sampling(),
        callbacks.Checkpoint(),
        callbacks.EpochScoring(score),
        callbacks.BatchScoring(score, name="b"),
    ]
    skorch.NeuralNetRegressor(nn.Linear(4, 1), max_epochs=1, callbacks=chosen).fit(X.numpy(), Y.numpy())
    assert stacks.frameworks == {"skorch"}
    assert stacks.seen == {
        ("callbacks", "Sampling", False, None, None),
        ("checkpoints", "Checkpoint", True, None, None),
        ("logging", "PrintLog", True, None, None),
        ("metrics", "EpochScoring", False, None, None),
        ("metrics for each batch", "BatchScoring", False, None, None),
    }
