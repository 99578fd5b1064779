"""A rerun starts from where the cell started, and says so when it cannot."""

import gc
import tracemalloc
from pathlib import Path

import pytest
from fingerprints import files, state, traceless

import nbgpudiag

pytestmark = pytest.mark.usefixtures("quick")
ANYWHERE = pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])

CELLS = {
    "a moved start_epoch": (
        "start_epoch = 0",
        "for epoch in range(start_epoch, 1):\n    for x, y in loader: step(x, y)\n    start_epoch = epoch + 1",
    ),
    "counters in objects": (
        "class State:\n    done = torch.tensor(0)\nprogress, todo = {'epochs': np.zeros(1)}, [1]",
        """
        while State.done < 1 and progress["epochs"][0] < 1 and todo:
            for x, y in loader: step(x, y)
            State.done += 1; progress["epochs"] += 1; todo.pop()
        """,
    ),
    "a model built in the cell": (
        "",
        """
        model = nn.Linear(4, 1).to(DEVICE); optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in DataLoader(data, 4): step(x, y)
        """,
    ),
    "a model that the cell moves": (
        "",
        "for x, y in loader: step(x, y)\nmodel.cpu(); weights = model.state_dict()",
    ),
    "data that the cell replaces": (
        "rows, hidden = torch.randn(96, 2, 2), torch.zeros(4, 4, device=DEVICE)",
        """
        rows = rows.to(DEVICE).flatten(1, 2)
        for x in rows.split(4): step(hidden := hidden * 0.5 + x, x[:, :1])
        """,
    ),
    "resuming from its own checkpoint": (
        "",
        """
        first = torch.load("last.pt") if os.path.exists("last.pt") else 0
        for epoch in range(first, 1):
            for x, y in loader: step(x, y)
            torch.save(epoch + 1, "last.pt")
        """,
    ),
    "a top-level await": ("import asyncio", "for x, y in loader:\n    step(x, y); await asyncio.sleep(0)"),
    "only evaluation": ("model.eval()", "with torch.no_grad():\n    for x, y in loader: model(x.to(DEVICE))"),
}
LIGHTNING = """
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
    class Learner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 1)
        def training_step(self, batch, _):
            self.log("loss", loss := self.net(batch[0]).square().mean())
            return loss
        def validation_step(self, batch, _):
            self.log("error", self.net(batch[0]).mean())
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())
        def train_dataloader(self):
            return DataLoader(data, batch_size=4, shuffle=True)
        def val_dataloader(self):
            return DataLoader(data, batch_size=48)
    model = Learner()
    trainer = lightning.Trainer(max_epochs=3, accelerator=DEVICE, devices=1, log_every_n_steps=2,
        logger=[CSVLogger("logs"), TensorBoardLogger("board")],
        callbacks=[ModelCheckpoint(every_n_train_steps=8, save_last="link")])
"""
HUGGING_FACE = """
    import transformers
    config = transformers.BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1,
        num_attention_heads=1, intermediate_size=4)
    model = transformers.BertForSequenceClassification(config)
    rows = [{"input_ids": torch.randint(9, (4,)), "labels": 0} for _ in range(64)]
    arguments = transformers.TrainingArguments("out", per_device_train_batch_size=4, num_train_epochs=1, save_steps=4,
        save_total_limit=1, logging_steps=2, report_to="tensorboard", use_cpu=DEVICE == "cpu")
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
"""


@pytest.mark.slow
@ANYWHERE
@pytest.mark.parametrize("kind", CELLS)
def test_the_cell_reruns(notebook, kind, device):
    notebook.run(CELLS[kind][0])
    notebook.profile(CELLS[kind][1])
    traceless(notebook)


@pytest.mark.places("process")
@pytest.mark.parametrize("options", ["", pytest.param("--steps 30", marks=pytest.mark.gpu)])
def test_lightning(notebook, decisive, options):
    notebook.run(LIGHTNING)
    notebook.profile("trainer.fit(model)", options)
    steps = notebook["trainer"].global_step
    experiment = traceless(notebook, batch_size=8)
    assert notebook["trainer"].global_step == steps
    assert experiment.code == "        return DataLoader(data, batch_size=8, shuffle=True)"
    notebook.run("trainer.fit_loop.max_epochs = 4; trainer.fit(model)")
    assert notebook["trainer"].current_epoch == 4


@pytest.mark.slow
@ANYWHERE
def test_hugging_face(notebook, decisive, device):
    notebook.run(HUGGING_FACE)
    run = notebook.profile("trainer.train()")
    trainer = notebook["trainer"]

    def describe():
        parts = {"weights": dict(trainer.model.named_parameters()), "moments": trainer.optimizer.state_dict()["state"]}
        return state(parts, identities=False), repr(trainer.state), trainer.lr_scheduler.last_epoch, files()

    before = describe()
    experiment = run.what_if(batch_size=16)
    assert experiment.speedup, experiment.reason
    assert describe() == before
    assert "per_device_train_batch_size=16, num_train" in experiment.code
    assert experiment.checked, experiment.sketch


@pytest.mark.parametrize(
    ("later", "words"),
    [("del model", "`model` has been deleted"), ("loader = DataLoader(data, 2)", "`loader` has been rebound")],
)
def test_what_was_rebound_or_deleted_is_named(notebook, later, words):
    run = notebook.loop()
    notebook.run(later)
    assert words in traceless(notebook, ["refused"]).reason
    assert all(offer.refusal for offer in run.offers())


def test_a_changed_constant_keeps_its_old_value(notebook):
    notebook.loop("LIMIT = 99", "assert LIMIT == 99")
    notebook.run("LIMIT = 0")
    assert "`LIMIT` has been rebound" in traceless(notebook).reason


def test_training_on_is_no_obstacle(notebook):
    notebook.loop("total = 0.0", "total += loss.item()")
    notebook.run("for x, y in loader: total += step(x, y).item()")
    traceless(notebook)


@pytest.mark.gpu
def test_what_has_died_is_named(notebook):
    notebook.loop("table = torch.ones(9, device='cuda')", before="doubled = table * 2; del table")
    assert "`table`" in traceless(notebook, ["refused"]).reason


def test_a_run_without_a_cell_is_refused(notebook):
    notebook.run("import nbgpudiag\nwith nbgpudiag.profile() as session:\n    for x, y in loader: step(x, y)")
    notebook.loop().save("run.json")
    for run in (notebook["session"].run, nbgpudiag.load(Path("run.json"))):
        for experiment in (run.what_if(num_workers=1), run.tune()):
            assert (experiment.verdict, "no cell to rerun" in experiment.reason) == ("refused", True)


def test_keeping_the_start_copies_neither_weights_nor_data(notebook):
    from nbgpudiag.notebook.cell import Cell
    from nbgpudiag.whatif.start import Start

    notebook.run(
        "big, names, rows = np.zeros(10**7), [str(n) for n in range(10**6)], [{'n': [n]} for n in range(10**5)]"
    )
    start = Start(Cell(notebook.shell, "big, names, rows, model"))
    gc.collect()
    tracemalloc.start()
    with start:
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert start.initial_state and peak < 2**20
