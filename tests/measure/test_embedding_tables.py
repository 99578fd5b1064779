"""Which embedding tables count as updated in vain, from real loops on the CPU and on the GPU."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.record.embeddings import EmbeddingTable, TableOptimizer

ROWS, WIDTH = 130_000, 16


class Words(nn.Module):
    def __init__(self, rows=ROWS, **options):
        super().__init__()
        self.positions = nn.Embedding(8, WIDTH)
        self.words = nn.Embedding(rows, WIDTH, **options)
        self.out = nn.Linear(WIDTH, 1)

    def forward(self, ids):
        return self.out(self.words(ids) + self.positions.weight).sum()


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleDict({"queries": nn.EmbeddingBag(ROWS // 2, WIDTH)})
        self.items = nn.Embedding(ROWS, WIDTH)

    def forward(self, ids):
        return (self.bags["queries"](ids) * (self.items(ids[:, 0]) - self.items(ids[:, 1]))).sum()


def train(model, optimizer=torch.optim.SGD, *, batch=4, loss=None, every=1, device="cpu", **options):
    optimizer = optimizer(model.parameters(), lr=0.1, **options)
    for step in range(6):
        ids = torch.arange(batch * 8, device=device).view(batch, 8)
        (loss(model, ids) if loss else model(ids)).backward()
        if (step + 1) % every == 0:
            optimizer.step()
            optimizer.zero_grad()


def profiled(model, *args, **options):
    with Recorder() as recorder:
        train(model, *args, **options)
    assert not [note for note in recorder.record.notes if "Embedding" in note or "probe" in note]
    return recorder.record.dense_embeddings


def test_a_large_table_is_described_with_its_line_and_optimizer():
    found = profiled(Words(), torch.optim.AdamW)
    assert found.tables == (EmbeddingTable("words", ROWS, WIDTH, lookups=32),)
    assert found.trained_elements == ROWS * WIDTH + 8 * WIDTH + WIDTH + 1
    assert found.optimizer == TableOptimizer("AdamW", weight_decay=True)
    assert found.gradient_s > 0
    assert [line.source for line in found.defined_at] == ["self.words = nn.Embedding(rows, WIDTH, **options)"]


@pytest.mark.skipif(not hasattr(torch._C._autograd.SavedTensor, "data"), reason="a bag's indices cannot be seen")
def test_bags_and_repeated_lookups_are_counted():
    found = profiled(Pairs(), momentum=0.9, every=6)
    assert [(table.name, table.lookups) for table in found.tables] == [("items", 8), ("bags.queries", 32)]
    assert found.optimizer == TableOptimizer("SGD", momentum=True)
    assert len(found.defined_at) == 2


def test_a_table_outside_any_class_is_found():
    small = nn.Embedding(8, WIDTH)
    large = nn.Embedding(130_001, WIDTH)
    found = profiled(nn.ModuleList([small, large]), loss=lambda _, ids: (large(ids) + small(ids[0])).sum())
    assert [line.source for line in found.defined_at] == ["large = nn.Embedding(130_001, WIDTH)"]


def frozen():
    model = Words()
    model.words.requires_grad_(False)
    return model


def as_output_layer(model, ids):
    return model(ids) + (torch.ones(WIDTH) @ model.words.weight.T).sum()


def whole_in_a_reentrant_checkpoint(model, ids):
    return checkpoint(lambda loss: loss * model.words.weight.norm(), model(ids), use_reentrant=True)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (frozen, {}),
        (lambda: Words(sparse=True), {}),
        (lambda: Words(scale_grad_by_freq=True), {}),
        (lambda: Words(rows=10_000), {}),
        (Words, {"batch": 4000}),
        (Words, {"loss": as_output_layer}),
        (Words, {"loss": whole_in_a_reentrant_checkpoint}),
    ],
    ids=["frozen", "sparse", "cannot be sparse", "small", "many rows used", "tied", "hidden use"],
)
def test_an_innocent_table_is_left_out(make, options):
    assert profiled(make(), **options) is None


def test_the_weights_are_those_of_an_unprofiled_run():
    plain, watched = Words(), Words()
    watched.load_state_dict(plain.state_dict())
    train(plain)
    assert profiled(watched)
    assert torch.equal(plain.words.weight, watched.words.weight)


@pytest.mark.gpu
def test_timing_the_gradient_makes_no_copy_of_it():
    def peak_bytes(run):
        model = Words().cuda()
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        return run(model, device="cuda"), torch.cuda.max_memory_allocated() - start

    _, plain_bytes = [peak_bytes(train) for _ in range(2)][-1]  # the first makes cuBLAS's workspace
    found, watched_bytes = peak_bytes(profiled)
    assert found.gradient_s > 0
    assert watched_bytes < plain_bytes + ROWS * WIDTH
