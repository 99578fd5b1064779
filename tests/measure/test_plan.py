"""The planned length of real loops, and the forecast that follows. Its error is for benchmarks/forecasts.py."""

import textwrap
import warnings
from dataclasses import replace

import pytest
import torch

import nbgpudiag
from nbgpudiag.diagnose.time_forecast import forecast
from nbgpudiag.present import html, text
from nbgpudiag.present.ending import warn_of_job
from nbgpudiag.record.model import Loader, Machine, Record, Span
from nbgpudiag.record.plan import Plan
from nbgpudiag.record.results import Experiment, Report
from nbgpudiag.run import Run

PRELUDE = """
import math, time, types
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm, trange

x = torch.ones(100, 4)
loader = DataLoader(x, batch_size=10)
loaders = {"train": loader, "val": loader}
model = torch.nn.Linear(4, 1)
args = types.SimpleNamespace(epochs=7)
config = {"steps": 50}

def step(batch=x):
    model(batch).sum().backward()

def epoch(batches):
    for i, batch in enumerate(tqdm(batches)):
        step(batch)

class Counted:
    calls = 0
    def __len__(self):
        Counted.calls += 1
        return 30
    def __iter__(self):
        return iter(range(30))
"""


@pytest.fixture
def profiled(tmp_path):
    def run(source, steps=8, setup=""):
        file = tmp_path / "train.py"
        file.write_text(f"{PRELUDE}\n{textwrap.dedent(setup)}\nwith session:\n{textwrap.indent(source, '    ')}")
        variables = {"session": nbgpudiag.profile(steps=steps), "folder": tmp_path}
        exec(compile(file.read_text(), str(file), "exec"), variables)
        assert variables["Counted"].calls == 0
        return variables["session"].run

    return run


@pytest.mark.parametrize(
    ("source", "plan"),
    [
        ("for _ in range(1, args.epochs + 1):\n  for batch in loader: step(batch)", Plan(passes=7)),
        ("for _ in trange(3): epoch(loader)", Plan(passes=3)),
        ("bar = tqdm(loader)\nfor batch in bar: step(batch)", Plan(passes=1)),
        ("for rate in (1, 2):\n  for _ in range(3): epoch(loader)", Plan(passes=6)),
        ("for _ in range(config['steps']): step()", Plan(steps=50)),
        ("for _ in range(int(1e3)): step()", Plan(steps=1000)),
        ("for _ in range(3):\n  for i in range(0, len(x), 8): step()", Plan(steps=39, epoch_steps=13)),
        ("for _ in range(3):\n  for i in range(x.shape[0] // 8): step()", Plan(steps=36, epoch_steps=12)),
        ("for _ in range(3):\n  for batch in x.split(8): step(batch)", Plan(steps=39, epoch_steps=13)),
        ("for e in range(9):\n  epoch(loader)\n  if e > 99: break", Plan(passes=9, may_stop_early=True)),
        ("for e in range(9):\n  epoch(loader)\n  for _ in loader: break", Plan(passes=9)),
        (
            "for _ in range(5):\n  for phase in ['train', 'val']:\n    for batch in loaders[phase]:\n"
            "      if phase == 'train': step(batch)",
            Plan(passes=5),
        ),
        ("own = DataLoader(x, sampler=Counted())\nfor batch in own: step(batch)", Plan(passes=1)),
        ("while True: epoch(loader)", Plan()),
        ("for i in range(99):\n  if i % 4 == 0: step()", Plan()),
        ("for _ in Counted(): step()", Plan()),
        ("for _ in range(2): step()\nfor _ in range(99): step()", Plan()),
    ],
)
def test_the_plan_is_read_from_the_loops(profiled, source, plan):
    record = profiled(source).record

    assert record.plan == plan
    assert not [note for note in record.notes if "length" in note]


LIGHTNING = """
    import lightning
    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model
        def training_step(self, batch):
            return self.model(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)
    def fit(**limits):
        lightning.Trainer(accelerator="cpu", default_root_dir=folder, logger=False, **limits).fit(Net(), loader)
"""
TRAINER = """
    import transformers
    class Net(torch.nn.Linear):
        def forward(self, rows):
            return {"loss": super().forward(rows).sum()}
    def fit(**limits):
        limits.update(per_device_train_batch_size=10, use_cpu=True, report_to=[])
        settings = transformers.TrainingArguments(folder, **limits)
        transformers.Trainer(Net(4, 1), settings, train_dataset=[{"rows": row} for row in x]).train()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "call", "steps"),
    [
        (LIGHTNING, "fit(max_epochs=4)", 40),
        (LIGHTNING, "for fold in range(2): fit(max_steps=12, accumulate_grad_batches=2)", 48),
        (TRAINER, "fit(num_train_epochs=4, gradient_accumulation_steps=2)", 40),
    ],
    ids=["Lightning", "Lightning by steps", "Trainer"],
)
def test_a_framework_gives_its_own_plan(profiled, setup, call, steps):
    assert profiled(call, setup=setup).record.plan == Plan(steps=steps)


def test_a_short_try_forecasts_the_whole_run(profiled, tmp_path):
    run = profiled("for _ in range(50):\n  for batch in loader:\n    step(batch)\n    time.sleep(0.005)", steps=25)

    expected = run.forecast

    assert expected.low_s < expected.total_s < expected.high_s
    assert expected.total_s > 500 * 0.005
    assert expected.epoch_s > 10 * 0.005
    assert expected.fits_job is None
    assert nbgpudiag.load(run.save(tmp_path / "run.json")).forecast == expected
    assert "An epoch takes" in run.to_html()
    assert "The whole run" in text.render(run.report)


def in_second_epoch(outcome="stopped", job_s=None, passes=10):
    """After 5 s of set-up: an epoch of 100 steps of 1 s, 20 s of evaluation, and 50 more steps."""
    spans = (
        Span("outside", 0, 5),
        Span("training", 5, 100, 100),
        Span("evaluation", 105, 20, 10),
        Span("training", 125, 50, 50),
    )
    loader = Loader("Rows", 1, 0, training=True, length=100, batches=150, passes=2)
    machine = Machine(job_ends_at=job_s and 1 + 175 + job_s)
    return Record(175, outcome, started_at=1, spans=spans, loaders=(loader,), machine=machine, plan=Plan(passes))


def test_every_epoch_gets_its_evaluation_and_the_set_up_counts_once():
    expected = forecast(in_second_epoch())

    assert expected.epoch_s == 120
    assert expected.total_s == 5 + 10 * 120


def test_a_loop_that_outlasts_its_plan_has_no_total():
    assert forecast(in_second_epoch(passes=1)).total_s is None


def test_a_finished_run_took_its_own_time():
    assert forecast(in_second_epoch("finished")).total_s == 175


@pytest.mark.parametrize(("outcome", "fits"), [("running", True), ("stopped", False)])
def test_a_stopped_run_must_fit_the_job_from_its_start(outcome, fits):
    assert forecast(in_second_epoch(outcome, job_s=1100)).fits_job is fits


def test_the_warning_names_a_measured_fix_that_is_enough():
    report = Run(in_second_epoch(job_s=600)).report
    small = Experiment({}, "faster", 2.1, 1.7, 2.5, label="pinned memory")
    large = Experiment({}, "faster", 3.0, 2.8, 3.2, label="workers 0 → 4")

    assert "Your job ends in 10 min, but training needs about 20 min. It must get 2.0× as fast." in html.page(report)
    assert "no what-if has surely gained that" in warn_of_job(replace(report, experiments=(small,)))
    assert "It would fit with workers 0 → 4" in text.render(replace(report, experiments=(small, large)))
    assert warn_of_job(Report(in_second_epoch(job_s=6000), ())) is None


@pytest.mark.gpu
@pytest.mark.simulator
def test_energy_is_that_of_the_cards_counter(profiled, monkeypatch):
    monkeypatch.setattr("nbgpudiag.diagnose.time_forecast.LEAST_ENERGY_S", 0)

    run = profiled("for _ in range(20):\n  step(x.cuda())\n  time.sleep(0.05)", steps=None, setup="model.cuda()")

    idle_w = 40
    assert run.forecast.energy_j == pytest.approx(idle_w * run.wall_s, rel=0.3)
    assert "Energy used" in text.render(run.report)


def test_loops_around_the_profile_are_no_part_of_its_plan():
    model = torch.nn.Linear(4, 1)
    for _ in range(2):
        with nbgpudiag.profile(steps=8) as session:
            for _ in range(50):
                model(torch.ones(4)).sum().backward()
        assert session.run.record.plan == Plan(steps=50)


def test_reading_the_loops_repeats_no_warning_of_their_source(profiled):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        run = profiled("for _ in range(20):\n    step()\n", setup=r'digits = "\d+"')
    assert run.record.plan.steps == 20
    assert len([warning for warning in shown if "invalid escape" in str(warning.message)]) == 1
