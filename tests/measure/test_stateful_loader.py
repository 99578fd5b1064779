"""torchdata's StatefulDataLoader is measured like a DataLoader."""

import subprocess
import sys

import pytest
import torch

import nbgpudiag

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 18

    def __getitem__(self, index):
        return torch.ones(4)


@pytest.mark.parametrize("state_first", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=["main", "new", "kept"]
)
def test_passes_and_workers_are_seen(settings, state_first):
    model = torch.nn.Linear(4, 1)
    loader = StatefulDataLoader(Rows(), 4, shuffle=True, **settings)
    with nbgpudiag.profile() as session:
        if state_first:
            loader.state_dict()
        for _ in range(2):
            for x in loader:
                model(x).sum().backward()
    record = session.run.record
    assert {(one.length, one.workers_seen) for one in record.loaders} == {(5, True)}
    assert [(one.passes, one.batches, one.samples) for one in record.loaders] == [(2, 10, 36)]
    assert record.loaders[0].effort.batches
    assert not [note for note in record.notes if "workers" in note or "failed" in note]


@pytest.mark.slow
def test_it_may_be_imported_within_the_cell_and_spawn_its_workers():
    script = """
import nbgpudiag, torch
with nbgpudiag.profile() as session:
    from torchdata.stateful_dataloader import StatefulDataLoader
    list(StatefulDataLoader(torch.ones(8, 4), 4, num_workers=1, multiprocessing_context="spawn"))
[loader] = session.run.record.loaders
print(loader.passes, loader.workers_seen, loader.effort.batches)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["1", "True", "2"]
