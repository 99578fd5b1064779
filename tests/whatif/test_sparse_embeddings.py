"""The change `sparse_embeddings`: its updates under each optimizer, its refusal and its code."""

import copy

import pytest
import torch
from torch import nn

from nbgpudiag.whatif.sparse_updates import SparseUpdates

MODEL = """
class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(130_000, 16)
        self.out = nn.Linear(16, 1)

    def forward(self, ids):
        return self.out(self.words(ids)).square().mean()

net = Words()
optimizer = {optimizer}
batches = DataLoader(torch.randint(130_000, (120, 5)), batch_size=4)
"""
LOOP = """
for ids in batches:
    optimizer.zero_grad()
    net(ids).backward()
    {clipping}
    optimizer.step()
"""


def profiled(notebook, optimizer, clipping=""):
    notebook.run(MODEL.format(optimizer=optimizer))
    return notebook.profile(LOOP.format(clipping=clipping))


@pytest.mark.parametrize("with_closure", [False, True])
def test_adam_leaves_the_tables_to_sparse_adam(with_closure):
    model = nn.Sequential(nn.Embedding(10, 2, sparse=True), nn.Linear(2, 1))
    by_hand = copy.deepcopy(model)
    both = [torch.optim.SparseAdam(by_hand[0].parameters(), 0.1), torch.optim.AdamW(by_hand[1].parameters(), 0.1)]
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(SparseUpdates())
    for ids in torch.tensor([[1, 2], [2, 3], [7, 7]]):
        model.zero_grad()
        by_hand.zero_grad()
        if with_closure:
            optimizer.step(lambda ids=ids: model(ids).sum().backward())
        else:
            model(ids).sum().backward()
            optimizer.step()
        by_hand(ids).sum().backward()
        for one in both:
            one.step()
    torch.testing.assert_close(model.state_dict(), by_hand.state_dict())


def test_with_sgd_the_results_agree_and_the_code_is_checked(notebook, decisive):
    run = profiled(notebook, "torch.optim.SGD(net.parameters(), lr=0.1)")
    result = run.what_if(sparse_embeddings=True)
    assert result.checked, result.sketch
    assert result.code.strip() == "self.words = nn.Embedding(130_000, 16, sparse=True)"
    assert result.same_results
    assert not notebook["net"].words.sparse


def test_with_adam_the_code_adds_an_optimizer_for_the_rows_in_use(notebook, decisive):
    run = profiled(notebook, "torch.optim.Adam(net.parameters(), lr=0.1)")
    result = run.what_if(sparse_embeddings=True)
    assert result.checked, result.sketch
    assert "tables = [net.words]" in result.code
    assert "Changes the optimization" in result.reason
    before = notebook["net"].words.weight.detach().clone()
    for _ in range(2):  # the pasted cell may be run again
        notebook.run(result.edits[0].apply(LOOP.format(clipping="")))
    moved = (notebook["net"].words.weight != before).any(1).nonzero().flatten()
    assert torch.equal(moved, notebook["batches"].dataset.unique())


def test_with_adam_and_clipping_it_runs_and_its_code_is_a_sketch(notebook, decisive):
    run = profiled(notebook, "torch.optim.AdamW(net.parameters())", "nn.utils.clip_grad_norm_(net.parameters(), 1)")
    result = run.what_if(sparse_embeddings=True)
    assert result.speedup, result.reason
    assert "clips gradients" in result.sketch
    assert "torch.optim.SparseAdam" in result.code


def test_tables_that_the_loop_calls_itself_are_all_edited(notebook, decisive):
    notebook.run("""
        ROWS = 130_000
        users = nn.Embedding(ROWS, 16)
        items = nn.Embedding.from_pretrained(torch.ones(ROWS, 16), freeze=False)
        optimizer = torch.optim.SGD([users.weight, items.weight], lr=0.1)
        """)
    run = notebook.profile("""
        for ids in torch.arange(120).view(30, 4):
            optimizer.zero_grad()
            (users(ids) * items(ids)).sum().backward()
            optimizer.step()
        """)
    result = run.what_if(sparse_embeddings=True)
    assert result.checked, result.sketch
    assert result.code.count("sparse=True") == 2


def test_it_is_refused_without_such_a_table(notebook, quick):
    run = notebook.loop()
    assert "No large embedding table" in run.what_if(sparse_embeddings=True).reason
    with pytest.raises(ValueError, match="sparse_embeddings must be True"):
        run.what_if(sparse_embeddings=False)
