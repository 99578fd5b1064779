"""Seeing inside the data pipeline: workers under each start method, transforms, and storage.

Lines, files and counts are measured. The times that the rules judge are made up; benchmarks/accuracy.py has real ones.
"""

import sys
import time
from dataclasses import replace

import pytest
import torch
from pipelines import (
    COSTLY_LINE,
    MOUNT_DELAY_MS,
    READERS,
    Files,
    Rows,
    blurred_pictures,
    costly,
    spin,
    train,
    write_files,
)
from torch.utils.data import DataLoader

import nbgpudiag
from nbgpudiag.measure.sampling.data_files import FileFinder
from nbgpudiag.record.model import Span

slow = pytest.mark.slow


def judge_as_starved(run, waiting=0.0):
    """The first finding, had the loop on a quiet machine spent nine tenths of its time waiting for its loader.

    `waiting` is the share of the loader's work in which it does not compute.
    """
    record = run.record
    (loader,) = record.loaders
    effort = replace(loader.effort, seconds=9.0, cpu_s=9.0 * (1 - waiting), queued_s=0.0, batches=100)
    starved = replace(
        record,
        wall_s=10.0,
        spans=(Span("training", 0.0, 10.0, steps=100, samples=100, sampled={"data": 9.0, "forward": 1.0}),),
        loaders=(replace(loader, effort=effort),),
        cards=(),
        host_memory=None,
        machine=replace(record.machine, queued_s=0.0, throttled_s=0.0, no_cuda_reason=None),
    )
    return nbgpudiag.Run(starved).findings[0]


@pytest.mark.parametrize(
    "start_method", [None, "fork", pytest.param("spawn", marks=slow), pytest.param("forkserver", marks=slow)]
)
def test_the_costly_line_is_found_in_whichever_process_runs_it(start_method):
    workers = {"num_workers": 1, "multiprocessing_context": start_method} if start_method else {}
    run = train(DataLoader(Rows(costly), 4, **workers))
    (loader,) = run.record.loaders
    assert (loader.batches, loader.start_method) == (40, start_method)
    costly_samples = [one for one in run.record.samples if one.location and one.location.source == COSTLY_LINE]
    assert {(sample.phase, sample.worker) for sample in costly_samples} == {("data", bool(start_method))}
    assert (run.lines.worker_s.sum() > 0) == bool(start_method)
    assert judge_as_starved(run).id == "slow-loading"


def test_a_workers_own_paths_are_not_taken_for_the_data(tmp_path):
    def _worker_loop(sockets):
        finder.look_at(sys._getframe())

    finder = FileFinder()
    _worker_loop(tmp_path)
    assert not finder.paths


def test_persistent_workers_outlive_the_run_and_are_judged_from_outside():
    loader = DataLoader(Rows(costly, 24), 4, num_workers=1, persistent_workers=True)
    assert train(loader).record.loaders[0].workers_seen
    again = train(loader)
    assert not again.record.loaders[0].workers_seen
    assert any("started before the cell" in note for note in again.record.notes)
    finding = judge_as_starved(again)
    assert (finding.id, finding.location.source) == ("slow-loading", "def __getitem__(self, index):")
    assert len(list(loader)) == 6


@slow
def test_the_costly_transform_is_named():
    run = train(DataLoader(blurred_pictures(), 2))
    blurring = tuple(sample for sample in run.record.samples if sample.activity == "transform GaussianBlur")
    assert blurring
    only_blurring = nbgpudiag.Run(replace(run.record, samples=blurring))
    assert "GaussianBlur" in judge_as_starved(only_blurring).title


def test_restarts_are_told_from_persistent_workers():
    rows = Rows(torch.tensor, 2)  # one batch a pass, so no usual wait for a batch is taken off the restarts
    restarting = DataLoader(rows, 2, num_workers=1, worker_init_fn=lambda _: time.sleep(0.1))
    (restarted,) = train(restarting, epochs=5).record.loaders
    assert restarted.passes == 5
    assert 4 * 0.1 / 2 <= restarted.restart_s <= restarted.wait_s
    (kept,) = train(DataLoader(rows, 2, num_workers=1, persistent_workers=True), epochs=5).record.loaders
    assert (kept.passes, kept.restart_s) == (5, 0)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("pipeline") / "data")


@slow
@pytest.mark.parametrize(("kind", "workers"), READERS)
def test_waiting_for_a_slow_mount(kind, workers, files, tmp_path, slow_mount, monkeypatch):
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path))
    mount = slow_mount(files, MOUNT_DELAY_MS, read_ms=kind.read_ms)
    run = train(DataLoader(kind(mount), 2, num_workers=workers))
    storage = run.record.storage
    assert (storage.mount, storage.kind, storage.folder) == (str(mount), "FUSE (slowfs)", str(mount))
    assert storage.files_per_batch == (4 if kind is Files else None)
    effort = run.record.loaders[0].effort
    assert effort.seconds - effort.cpu_s >= effort.batches * MOUNT_DELAY_MS / 1000
    finding = judge_as_starved(run, waiting=0.9)
    assert finding.id == "slow-storage"
    assert finding.command.startswith(f'cp -r {mount} "$SLURM_TMPDIR"/')


@slow
def test_computing_on_files_from_a_slow_mount_is_not_storage(tmp_path, slow_mount):
    (tmp_path / "row.txt").write_text("1")
    path = slow_mount(tmp_path, 0) / "row.txt"

    def read(_):
        spin(0.01)
        return int(path.read_text())

    run = train(DataLoader(Rows(read, 20), 2))
    effort = run.record.loaders[0].effort
    assert effort.cpu_s >= effort.batches * 2 * 0.01 > 0
    assert judge_as_starved(run, waiting=0.1).id == "slow-loading"


def test_sleeping_is_not_storage(tmp_path):
    def read(_):
        time.sleep(0.02)
        return len(tmp_path.name)

    finding = judge_as_starved(train(DataLoader(Rows(read, 40), 2)), waiting=0.9)
    assert (finding.id, finding.location.source) == ("slow-loading", "time.sleep(0.02)")
