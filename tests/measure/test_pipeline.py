"""Seeing inside the data pipeline: workers under each start method, transforms, and storage."""

import sys
import time

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms

import nbgpudiag
from nbgpudiag.measure.sampling.data_files import FileFinder


def train(loader, epochs=1):
    model = nn.Linear(1, 1)
    with nbgpudiag.profile() as session:
        for _ in range(epochs):
            for x in loader:
                model(x.float().mean().reshape(1, 1)).backward()
    return session.run


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Rows:
    def __init__(self, read, count=160):
        self.read, self.count = read, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.read(index)


def costly(_):
    return torch.tensor(sum(number * number for number in range(60_000)) % 7)


@pytest.mark.parametrize("start_method", [None, "fork", "spawn", "forkserver"])
def test_the_costly_line_is_found_in_whichever_process_runs_it(start_method):
    workers = {"num_workers": 1, "multiprocessing_context": start_method} if start_method else {}
    run = train(DataLoader(Rows(costly), 4, **workers))
    (loader,) = run.record.loaders
    assert run.findings[0].id == "slow-loading"
    assert "number * number" in run.findings[0].location.source
    assert (loader.batches, loader.start_method) == (40, start_method)
    assert (run.lines.worker_s.sum() > 0) == bool(start_method)


def test_a_workers_own_paths_are_not_taken_for_the_data(tmp_path):
    def _worker_loop(sockets):
        finder.look_at(sys._getframe())

    finder = FileFinder()
    _worker_loop(tmp_path)
    assert not finder.paths


def test_persistent_workers_outlive_the_run_and_are_judged_from_outside():
    loader = DataLoader(Rows(costly), 4, num_workers=1, persistent_workers=True)
    assert train(loader).record.loaders[0].workers_seen
    again = train(loader)
    assert not again.record.loaders[0].workers_seen
    assert any("started before the cell" in note for note in again.record.notes)
    assert (again.findings[0].id, again.findings[0].location.source) == (
        "slow-loading",
        "def __getitem__(self, index):",
    )
    assert len(list(loader)) == 40


def test_the_costly_transform_is_named():
    picture, steps = Image.new("RGB", (160, 160)), [transforms.ToTensor(), transforms.GaussianBlur(21)]
    run = train(DataLoader(Rows(lambda _: transforms.Compose(steps)(picture), 60), 2))
    assert "GaussianBlur" in run.findings[0].title


def test_restarts_are_told_from_persistent_workers():
    rows = Rows(torch.tensor, 4)
    restarted = train(DataLoader(rows, 2, num_workers=1, worker_init_fn=lambda _: time.sleep(0.1)), 10)
    assert restarted.findings[0].id == "worker-restarts"
    kept = train(DataLoader(rows, 2, num_workers=1, persistent_workers=True), 10)
    assert (kept.record.loaders[0].passes, kept.record.loaders[0].restart_s) == (10, 0)


class Files(Rows):
    def __init__(self, folder):
        self.paths, self.count = sorted(folder.glob("*.png")), 60

    def __getitem__(self, index):
        return np.array(Image.open(self.paths[index])) + np.array(Image.open(self.paths[index - 1]))


class Native(Files):
    def __getitem__(self, index):
        from torchvision.io import read_file

        return read_file(str(self.paths[index]))[:8]


class Scans(Rows):
    def __init__(self, folder):
        self.scans, self.count = h5py.File(folder / "scans.h5")["scans"], 60

    def __getitem__(self, index):
        return self.scans[index * 37 % 60, :8]


class Mapped(Rows):
    def __init__(self, folder):
        self.tokens, self.count = np.memmap(folder / "tokens.bin", np.uint8, "r"), 60

    def __getitem__(self, index):
        return np.array(self.tokens[index << 23 :][:8])


@pytest.mark.parametrize(("kind", "workers"), [(Files, 0), (Files, 2), (Native, 0), (Scans, 0), (Mapped, 1)])
def test_waiting_for_a_slow_mount(kind, workers, tmp_path, slow_mount, monkeypatch):
    (data := tmp_path / "data").mkdir()
    for number in range(60):
        Image.new("L", (4, 4)).save(data / f"{number}.png")
    with h5py.File(data / "scans.h5", "w") as file:
        file.create_dataset("scans", data=np.zeros((60, 1 << 19), np.uint8))
    with (data / "tokens.bin").open("wb") as file:
        file.truncate(60 << 23)
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path))
    mount = slow_mount(data, 8, read_ms=8 * (kind in (Scans, Mapped)))
    run = train(DataLoader(kind(mount), 2, num_workers=workers))
    first, storage = run.findings[0], run.record.storage
    assert first.id == "slow-storage"
    assert (storage.mount, storage.kind, storage.folder) == (str(mount), "FUSE (slowfs)", str(mount))
    assert storage.files_per_batch == (4 if kind is Files else None)
    assert first.command.startswith(f'cp -r {mount} "$SLURM_TMPDIR"/')


def test_computing_on_files_from_a_slow_mount_is_not_storage(tmp_path, slow_mount):
    (tmp_path / "row.txt").write_text("1")
    path = slow_mount(tmp_path, 0) / "row.txt"
    run = train(DataLoader(Rows(lambda _: spin(0.015) or int(path.read_text()), 40), 2))
    assert run.findings[0].id == "slow-loading"


def test_sleeping_is_not_storage(tmp_path):
    def read(_):
        time.sleep(0.005)
        return len(tmp_path.name)

    first = train(DataLoader(Rows(read, 80), 2)).findings[0]
    assert (first.id, first.location.source) == ("slow-loading", "time.sleep(0.005)")
