"""Checkpointing keeps less for the backward pass and gives the same gradients, as a change and as its code."""

import copy

import pytest
import torch
from torch import nn

from nbgpudiag.whatif import recompute


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"the body": nn.ModuleList(flat() for _ in range(3))})

    def forward(self, x):
        for block in self.parts["the body"]:
            x = x + block(x)
        return x


def flat():
    return nn.Sequential(*[layer for _ in range(5) for layer in (nn.Linear(8, 8), nn.ReLU(inplace=True))])


def train(model):
    """Return how many tensors were kept outside checkpoints, and the gradients."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        loss = model(torch.ones(4, 8)).sum()
    return sum(tensor.numel() > 0 for tensor in kept), torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("make", [flat, Blocks])
def test_the_change_and_its_code_keep_less_and_compute_the_same(make):
    plain = make()
    changed, edited = copy.deepcopy(plain), copy.deepcopy(plain)
    recompute.turn_on(changed)
    for _ in range(2):
        exec(recompute.as_code(edited, "net"), {"net": edited})
    kept, gradients = train(plain)
    assert train(changed)[0] == train(edited)[0] < 0.7 * kept
    torch.testing.assert_close(train(changed)[1], gradients)
    torch.testing.assert_close(train(edited)[1], gradients)


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_can_be_turned_off(notebook, quick, reentrant):
    run = notebook.profile(f"""
        from torch.utils.checkpoint import checkpoint
        for x, y in loader:
            time.sleep(0.001)
            checkpoint(model, x.requires_grad_(), use_reentrant={reentrant}).sum().backward()
        """)
    assert run.what_if(checkpointing=False).speedup


def test_turned_off_it_passes_on_the_error_of_its_function(notebook, quick):
    run = notebook.profile("""
        from torch.utils.checkpoint import checkpoint
        DIVISOR = 1
        for x, y in loader:
            checkpoint(lambda x: model(x) * (1 / DIVISOR), x, use_reentrant=False).sum().backward()
        """)
    assert "ZeroDivisionError" in run.what_if(checkpointing=False, variables={"DIVISOR": 0}).reason


def test_a_model_without_blocks_is_refused(notebook, quick):
    run = notebook.loop(setup="model = nn.Linear(4, 1)")
    assert "no ModuleList or Sequential" in run.what_if(checkpointing=True).reason


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("y = keep(model, x, use_reentrant=False)", "y = model(x)"),
        (
            "y = keep(lambda x, by: model(x) * by, x, by=2, use_reentrant=False)",
            "y = (lambda x, by: model(x) * by)(x, by=2)",
        ),
        (
            "y = checkpoint_sequential(list(model), 2, x, use_reentrant=False)",
            "y = checkpoint_sequential(list(model), 1, x, use_reentrant=False)",
        ),
    ],
)
def test_the_code_to_turn_it_off_is_checked_and_spares_a_namesake(notebook, decisive, line, kept):
    notebook.run("""
        from torch.utils.checkpoint import checkpoint as keep, checkpoint_sequential
        def checkpoint(model): pass
        """)
    run = notebook.profile(f"for x, _ in loader:\n    {line}\n    y.sum().backward()\n    checkpoint(model)")
    result = run.what_if(checkpointing=False)
    assert result.checked, result.sketch
    assert result.code.strip() == kept
    assert result.same_results
