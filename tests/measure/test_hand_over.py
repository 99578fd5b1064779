"""What decides whether workers can help, measured on real loaders. The times that the rules judge are made up."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import nbgpudiag
from nbgpudiag.record.model import Span, ThreadTime

BATCH_S = 0.001  # about what joining 32 small graphs takes


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_workers_are_not_advised_for_small_graphs_in_memory():
    geometric = pytest.importorskip("torch_geometric")
    graph = geometric.data.Data(x=torch.ones(20, 16), edge_index=torch.zeros(2, 60, dtype=torch.long))
    model = nn.Linear(16, 1)
    with nbgpudiag.profile() as session:
        for batch in geometric.loader.DataLoader([graph] * 3200, batch_size=32):
            model(batch.x).mean().backward()
    record = session.run.record
    (loader,) = record.loaders
    assert loader.batch_tensors >= 4  # the features, the edges, and each node's and graph's place

    making_s = 100 * BATCH_S
    sampled = {"data": making_s, "forward": making_s / 4}
    starved = replace(
        record,
        spans=(Span("training", 0.0, sum(sampled.values()), steps=100, samples=3200, sampled=sampled),),
        loaders=(replace(loader, wait_s=making_s, effort=ThreadTime(making_s, making_s, 0.0, 100)),),
        cards=(),
        machine=replace(record.machine, cores=16, queued_s=0.0, throttled_s=0.0, no_cuda_reason=None),
    )
    first = nbgpudiag.Run(starved).findings[0]
    assert first.id in ("slow-loading", "loader-overhead")
    assert "num_workers" not in (first.command or "")


@pytest.mark.parametrize(("is_made_anew", "objects"), [(False, 1), (True, 3)])
def test_a_loader_that_is_made_for_each_epoch_is_told_from_one_that_is_kept(is_made_anew, objects):
    rows = torch.ones(8, 1)
    model = nn.Linear(1, 1)
    loader = DataLoader(rows, 4)
    with nbgpudiag.profile() as session:
        for _ in range(3):
            if is_made_anew:
                loader = DataLoader(rows, 4)
            for x in loader:
                model(x).sum().backward()
    assert [(each.passes, each.objects) for each in session.run.record.loaders] == [(3, objects)]
