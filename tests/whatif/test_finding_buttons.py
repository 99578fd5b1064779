"""The buttons for recompiles, CUDA's debugging variables, too few cores and unused batches, and what they measure."""

import builtins
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from made_up_runs import COMPUTING, HEALTHY, recorded

from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.record.model import Compiling, Machine, Model, Observation, ThreadTime
from nbgpudiag.record.results import Report
from nbgpudiag.sandbox.deadline import Deadline, Unwatched
from nbgpudiag.sandbox.effects.file_overlay import FileView
from nbgpudiag.sandbox.sandbox import Sandbox
from nbgpudiag.whatif import changes, experiment, offers, reuse, timing
from nbgpudiag.whatif.loader_overrides import Loaders
from nbgpudiag.whatif.trials import TrialRunner

BLOCKING = "CUDA_LAUNCH_BLOCKING"
RECOMPILES = Compiling(80.0, 1, 50, recompiles=7, recompile_s=70.0, cause="shape", limit_reached=True)
CROWDED = recorded({"data": 0.02, "backward": 0.01}, effort=ThreadTime(17.0, 2.8, 14.2, 100), num_workers=6)
UNUSED = recorded({"data": 0.001, "backward": 0.002}, unused=True)
NEEDS_STANCES = pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="needs PyTorch 2.6")


@pytest.mark.parametrize(
    ("record", "first"),
    [
        (replace(HEALTHY, wall_s=90.0, compiling=RECOMPILES), {"compile": False}),
        (replace(HEALTHY, clues=(Observation("debug", BLOCKING, None),)), {"cuda_debugging": False}),
        (replace(CROWDED, machine=Machine(cores=1, queued_s=1.5)), {"cached_batch": True}),
        (replace(UNUSED, model=Model("cuda:0", 1000)), {"cached_batch": True}),
    ],
)
def test_the_finding_has_a_button_up_front(record, first):
    shown = [offer for offer in offers.offers(Report(record, tuple(diagnose(record))), None) if offer.primary]
    assert shown[0].changes == first
    assert "On the CPU" not in [offer.name for offer in shown]


@pytest.mark.parametrize(("asked", "words"), [({"compile": False}, "not use"), ({"cuda_debugging": False}, "neither")])
def test_what_is_not_on_cannot_be_turned_off(asked, words):
    assert words in changes.obstacle(COMPUTING, changes.check(asked), {})


@NEEDS_STANCES
def test_without_compile_charges_the_runs_recompiles_to_the_baseline(notebook, decisive):
    setup = "double = torch.compile(lambda x: x * 2, backend='eager')"
    run = notebook.loop(setup, "double(x)")
    record = replace(run.record, compiling=replace(RECOMPILES, recompile_s=2400.0))  # 100 s for each step of 4 samples
    result = experiment.what_if(replace(run.report, record=record), run.start, {"compile": False}, None, Unwatched())
    assert result.before.throughput == pytest.approx(0.04, rel=0.05)
    assert result.after.throughput > 1
    assert "A longer one may gain less" in result.reason
    assert result.checked and "force_eager" in result.code
    assert result.compile_s is None
    assert _compiles()


def _compiles():
    return torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.zeros(())).item() == 1


def started_with_blocking(rerun):
    return BLOCKING in Path("/proc/self/environ").read_text(errors="replace")


@pytest.mark.places("process")
def test_a_rerun_without_cuda_debugging_gets_a_process_without_it(notebook, place, monkeypatch):
    monkeypatch.setenv(BLOCKING, "1")
    run = notebook.loop()
    with Sandbox(run.record, run.start, Deadline(900, Unwatched())) as sandbox:
        sandbox.start_without(changes.unset_at_start({"cuda_debugging": False}))
        assert sandbox.run(started_with_blocking, FileView()) is False


def test_no_loading_loads_once_for_all_epochs_and_counts_the_loaders_samples(notebook, quick):
    notebook.run("loader = DataLoader(data, 24, collate_fn=lambda rows: torch.randn(5 * len(rows), 4))")
    run = notebook.profile("""
    sums = set()
    for epoch in range(6):
        for x in loader:
            step(x, x[:, :1])
            sums.add(x.sum().item())
            assert len(sums) == 1 or len(sums) > 4 * epoch  # all batches are one, or all differ
    """)
    with Sandbox(run.record, run.start, Deadline(900, Unwatched())) as sandbox:
        trial = TrialRunner(run.report, sandbox).trial({"cached_batch": True}, 900)
    assert trial.batch == 24
    assert trial.record.loaders[0].passes > 1


def test_a_ceiling_is_not_timed_in_the_epoch_that_computes_its_statement(monkeypatch):
    now_s = 0.0
    results = reuse.Reuse()
    monkeypatch.setattr(timing, "perf_counter", lambda: now_s)
    monkeypatch.setattr(builtins, reuse.NAME, results, raising=False)
    loaders = Loaders(None)
    pace = timing.Pace(window_s=0.5, most_s=600, step_s=0.01, warm_up_s=0, whole_passes=True)
    timer = timing.StepTimer(pace, loaders, None, lambda steps: None)
    for _ in range(3):
        loaders.passes += 1
        for _ in range(10):
            now_s += 0.01
            timer(True, 8)
        if not results.has():
            now_s += 5
            results.keep(1.0)
    assert sum(block.seconds for block in timer.steady()) == pytest.approx(0.1)
