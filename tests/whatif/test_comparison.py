"""Figures, verdicts, Tune and the code to keep. How true the figures are is for benchmarks/whatif.py."""

import math
import random
import re
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from fingerprints import state, traceless
from made_up_runs import COMPUTING, HEALTHY, WAITING, recorded

from nbgpudiag.diagnose.sizing import larger_batch, most_workers
from nbgpudiag.record.model import Gpu, Location, Machine
from nbgpudiag.record.results import Arm, Report
from nbgpudiag.sandbox.deadline import Unwatched
from nbgpudiag.whatif import caveats, experiment, interval
from nbgpudiag.whatif.changes import ALL, needs_epoch_end, obstacle, prediction, step_growth
from nbgpudiag.whatif.changes.base import SearchState
from nbgpudiag.whatif.keep import code_to_keep
from nbgpudiag.whatif.offers import offers
from nbgpudiag.whatif.source_edit import Facts
from nbgpudiag.whatif.trials import TrialRunner

SLEEPY = """
    class Sleepy(TensorDataset):
        def __getitem__(self, index):
            time.sleep(0.01)
            return super().__getitem__(index)
    held_out = DataLoader(data, batch_size=32)
    loader = DataLoader(Sleepy(*data.tensors), 4,  # shuffled
                        shuffle=True)
    other = DataLoader(data, batch_size=4, shuffle=True)
"""


@pytest.fixture
def set_throughput(quick, monkeypatch):
    """`set_throughput(formula)`: reruns are real, but their throughput is `formula(trial)` and not the clock's."""
    measure = TrialRunner.trial

    def use(formula):
        def trial(*args, **kwargs):
            measured = measure(*args, **kwargs)
            return replace(measured, throughput=formula(measured), error=0.0)

        monkeypatch.setattr(TrialRunner, "trial", trial)

    return use


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.3])
def test_stopping_early_keeps_false_verdicts_rare(noise):
    chance, wrong = random.Random(0), 0
    for _ in range(400):
        ratios = []
        while len(ratios) < 10 and not (ratios and interval.estimate(ratios, [noise]).clear):
            ratios.append(math.exp(chance.gauss(0, noise)))
        wrong += interval.estimate(ratios, [noise]).verdict in ("faster", "slower")
    assert wrong <= 20


@pytest.mark.parametrize(
    ("ratios", "verdict", "clear"),
    [
        ([2.0, 2.02, 1.99], "faster", True),
        ([0.5, 0.51, 0.5], "slower", True),
        ([1.02, 1.021, 1.02], "no-difference", True),
        ([0.8, 1.6, 1.3], "undecided", False),
        ([0.9, 2.4, 1.9], "undecided", False),
        ([2.0, 2.0, 0.4, 2.02, 1.99], "faster", True),
        ([2.0], "faster", False),
    ],
)
def test_verdicts(ratios, verdict, clear):
    found = interval.estimate(ratios, [0.01])
    assert (found.verdict, found.clear) == (verdict, clear)
    assert found.low < found.speedup < found.high


@pytest.mark.slow
def test_a_result_has_both_breakdowns_and_the_users_line(notebook, decisive):
    notebook.loop(SLEEPY)
    result = traceless(notebook, cached_batch=True)
    assert result.low < result.speedup < result.high
    assert result.before.throughput < 1 / 0.01  # each row sleeps that long
    for arm in result.before, result.after:
        assert arm.phases["data"] > 0
        assert sum(arm.phases.values()) == pytest.approx(1 / arm.throughput)
    assert result.before.epoch_s == pytest.approx(96 / result.before.throughput)
    assert result.before.bottleneck and result.after.bottleneck
    assert repr(result).startswith("<no loading: faster, ")
    result = traceless(notebook, num_workers=2, batch_size=8)
    assert (
        result.code.replace("  ", "")
        == "loader = DataLoader(Sleepy(*data.tensors), 8,# shuffled\nshuffle=True, num_workers=2)"
    )
    assert result.code_at.line == 6 and result.code_at.file.startswith("Cell")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "cell", "changes", "code"),
    [
        (
            "",
            "for x, y in DataLoader(data, 4): step(x, y)",
            {"num_workers": 1},
            "for x, y in DataLoader(data, 4, num_workers=1): step(x, y)",
        ),
        (
            "é = DataLoader(data, batch_size=4, num_workers=1, persistent_workers=True, drop_last=True)",
            "for x, y in é: step(x, y)",
            {"num_workers": 0},
            "é = DataLoader(data, batch_size=4, num_workers=0, drop_last=True)",
        ),
        ("ROWS = 4", "for _ in range(20): step(*data[:ROWS])", {"variables": {"ROWS": 8}}, "ROWS = 8"),
    ],
)
def test_the_code_to_keep(notebook, decisive, setup, cell, changes, code):
    notebook.run(setup)
    assert notebook.profile(cell).what_if(**changes).code == code


@pytest.mark.slow
@pytest.mark.parametrize(("options", "cached"), [("--steps 14", False), ("", True)])
def test_a_warm_cache_does_not_hide_slow_storage(notebook, quick, slow_mount, tmp_path, options, cached):
    (source := tmp_path / "source").mkdir()
    for n in range(20 if cached else 400):
        (source / str(n)).write_text("1")
    notebook.variables["ROOT"] = slow_mount(source, 80, once=True)
    notebook.run("""
        class Files:
            paths = sorted(ROOT.iterdir())
            def __len__(self): return len(self.paths)
            def __getitem__(self, index):
                return data[int(self.paths[index].read_text())][0].repeat(2, 1), torch.zeros(2, 1)
        loader = DataLoader(Files(), None, shuffle=True)
    """)
    result = notebook.profile("for x, y in loader: step(x, y)", options).what_if(num_workers=0)
    assert ("cached now" in (result.reason or "")) == cached
    assert cached or max(result.before.throughput, result.after.throughput) < 2 / 0.08  # no file came from the cache


@pytest.mark.slow
def test_persistent_workers_are_measured_across_epochs(notebook, quick):
    notebook.run("loader = DataLoader(data, 16, num_workers=1, worker_init_fn=lambda _: time.sleep(0.4))")
    run = notebook.profile("for _ in range(2):\n    for x, y in loader: step(x, y)")
    result = run.what_if(persistent_workers=True)
    assert result.speedup
    assert result.before.epoch_s > 0.39  # the workers' restart is in it, though no timed step follows one


def test_the_jobs_remaining_time_is_given_in_epochs(notebook, quick):
    run = notebook.loop()
    run.record = replace(run.record, machine=replace(run.record.machine, job_ends_at=run.record.started_at + 3600))
    assert re.search(r"The job has \d+ min left", run.what_if().reason)


class Stopping(Unwatched):
    def __init__(self, after):
        self.after, self.texts, self.stored = after, [], 0

    def progress(self, text, share):
        assert 0 <= share <= 1
        self.texts.append(text)

    def should_stop(self):
        return any(text.startswith(self.after) for text in self.texts)

    def done(self):
        self.stored += 1


@pytest.mark.parametrize(("after", "measured"), [("Round 1", False), ("Round 2", True)])
def test_stop_keeps_the_rounds_so_far(notebook, quick, monkeypatch, after, measured):
    monkeypatch.setattr(experiment, "MOST_ROUNDS", 5)
    run = notebook.loop()
    run.watcher = Stopping(after)
    result = run.what_if()
    assert (bool(result.speedup), "Stopped" in result.reason, run.watcher.stored) == (measured, True, 1)


def test_stop_works_before_the_first_step(notebook, quick):
    run = notebook.loop("PAUSE = 0", before="time.sleep(PAUSE)")
    run.watcher, threads = Stopping("Round 1"), threading.active_count()
    assert "Stopped" in traceless(notebook, ["stopped"], variables={"PAUSE": 3600}).reason
    assert threading.active_count() <= threads


@pytest.mark.slow
def test_tune_finds_workers_and_keeps_the_mathematics(notebook, set_throughput):
    set_throughput(lambda trial: trial.batch * (2 if trial.record.loaders[0].num_workers else 1))
    notebook.run(SLEEPY.replace("*data.tensors), 4", "*data[:48]), 2"))
    notebook.run("loaders = {'train': loader}")  # a rerun stands another dict in for this one
    run = notebook.profile("for x, y in loaders['train']: step(x, y)")
    before = state(notebook.variables)
    result = run.tune(seconds=900)
    assert state(notebook.variables) == before
    assert (list(result.changes), result.verdict) == (["num_workers"], "faster")
    assert result.label.startswith("Tune: workers 0 → ") and run.experiments == [result]


@pytest.mark.slow
def test_tune_changes_the_batch_when_allowed(notebook, set_throughput):
    set_throughput(lambda trial: trial.batch)
    run = notebook.loop("loader = DataLoader(data, 2)")
    assert run.tune(seconds=900, allow="batch_size").changes["batch_size"] >= 8


@pytest.mark.parametrize(("peak", "batch"), [(2**30, 128), (5 * 2**30, 64), (2**33, None)])
def test_a_larger_batch_fits_the_card(peak, batch):
    assert larger_batch(recorded({"backward": 0.1}, peak=peak)) == batch


def test_workers_are_sized_by_the_training_loader():
    validation = replace(WAITING.loaders[0], dataset="Files", training=False, wait_s=20.0)
    record = replace(COMPUTING, loaders=(*COMPUTING.loaders, validation), machine=Machine(cores=4))
    assert most_workers(record) == 3


def test_what_a_rerun_must_allow_for():
    assert step_growth(HEALTHY, {"batch_size": 128, "num_workers": 2}) == 4
    assert step_growth(HEALTHY, {"amp": True}) == 1
    assert needs_epoch_end({"num_workers": 2, "prefetch_factor": 4})
    assert not needs_epoch_end({"num_workers": 2})


def on_card(capability):
    return replace(HEALTHY, cards=(Gpu(0, "card", 2**34, capability=capability),))


def kept(changes, cell="", record=HEALTHY, packages=()):
    made_at = Location("Cell 1", cell[: cell.find("DataLoader")].count("\n") + 1, "")
    return code_to_keep(Facts(record, (), {"Cell 1": cell}, cell, made_at=made_at, packages=packages), changes).code


@pytest.mark.parametrize(("capability", "half"), [(7.5, "float16"), (8.6, "bfloat16"), (None, "float16")])
def test_buttons_and_code_take_the_capability_from_the_record(monkeypatch, capability, half):
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was initialized"))
    record = on_card(capability)
    [button] = [offer for offer in offers(Report(record, ()), None) if offer.name == "Mixed precision"]
    assert ("GradScaler" in button.caution) == (half == "float16")
    assert f"torch.{half})" in kept({"amp": True}, record=record)


@pytest.mark.parametrize(("capability", "has_tf32"), [(7.5, False), (8.0, True)])
def test_tf32_is_offered_only_where_the_card_has_it(capability, has_tf32):
    record = on_card(capability)
    names = ["More workers", "Pinned memory", "Larger batch", "No loading", "Mixed precision", "TF32"]
    names += ["cuDNN benchmark", "On the CPU"]
    if not has_tf32:
        names.remove("TF32")
    assert [offer.name for offer in offers(Report(record, ()), None)] == names
    assert (prediction(record, {"tf32": True}) is not None) == has_tf32
    search = SearchState(record, {}, waits_for_files=False, whole_passes=False, predict=lambda changes: None)
    assert ("tf32" in [change.key for change in ALL if change.candidates(search)]) == has_tf32
    reason = obstacle(record, {"tf32": True}, {})
    assert reason is None if has_tf32 else "capability 8.0 or more, and this one has 7.5" in reason


@pytest.mark.parametrize(
    ("package", "cell", "changes", "code"),
    [
        (
            "transformers",
            "args = TrainingArguments('out', per_device_train_batch_size=8)",
            {"batch_size": 64, "num_workers": 2, "amp": True},
            "args = TrainingArguments('out', per_device_train_batch_size=64, dataloader_num_workers=2, bf16=True)",
        ),
        (
            "lightning",
            "rows = DataLoader(data)\ntrainer = L.Trainer()",
            {"amp": "float16", "num_workers": 2},
            'rows = DataLoader(data, num_workers=2)\n# Cell 1, line 2\ntrainer = L.Trainer(precision="16-mixed")',
        ),
        (
            "torch",
            "batches = BatchSampler(order, 32, False)\nrows = DataLoader(data, batch_sampler=batches)",
            {"batch_size": 64},
            "batches = BatchSampler(order, 64, False)",
        ),
        ("torch", "", {"tf32": True}, 'torch.set_float32_matmul_precision("high")'),
        (
            "torch",
            "torch.backends.fp32_precision = 'ieee'",
            {"tf32": True},
            "torch.backends.cuda.matmul.fp32_precision = \"tf32\"\ntorch.backends.fp32_precision = 'ieee'",
        ),
    ],
)
def test_the_code_to_keep_follows_the_users_own_interface(package, cell, changes, code):
    assert kept(changes, cell, on_card(8.0), {package}) == code


def test_the_caveat_on_a_quick_baseline_promises_no_gain_since_the_change_may_be_slower():
    runner = SimpleNamespace(record=HEALTHY, counts_samples=True, waits_for_files=False, whole_passes=False)
    [caveat] = caveats.about_speed(runner, Arm(throughput=1000.0), predicted=None)
    assert "will matter less" in caveat
    assert not re.search(r"\bgain", caveat)
