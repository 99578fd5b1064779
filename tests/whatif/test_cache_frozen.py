"""`cache_frozen`: the cache itself, and its button, refusals and code."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nbgpudiag
from nbgpudiag.runtime.patches import Patches
from nbgpudiag.whatif import frozen_results
from nbgpudiag.whatif.changes.cache_frozen import CacheFrozen
from nbgpudiag.whatif.frozen_results import FrozenResults
from nbgpudiag.whatif.timing import StepTimer

SETUP = """
class Slow(nn.Linear):
    def forward(self, x):
        time.sleep(0.01)
        return super().forward(x)

backbone = nn.Sequential(Slow(4, 16), nn.BatchNorm1d(16), nn.Tanh()).requires_grad_(False).eval()
head = nn.Linear(16, 1)
optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
loader = DataLoader(data, batch_size=BATCH, shuffle=True)
"""
LOOP = """
for epoch in range(EPOCHS):
    for x, y in loader:
        optimizer.zero_grad()
        (head(backbone(x)) - y).square().mean().backward()
        optimizer.step()
"""


def profile(notebook, batch=24, epochs=8, also=""):
    notebook.run(SETUP.replace("BATCH", str(batch)) + also)
    return notebook.profile(LOOP.replace("EPOCHS", str(epochs)))


def losses_of_a_model_with_a_new_head(results=None, workers=0):
    """The losses of three shuffled epochs with an evaluation after each, and how often the first layer trained."""
    torch.manual_seed(0)
    frozen = [nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 8)]
    model = nn.Sequential(*frozen).requires_grad_(False).append(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model[-1].parameters(), lr=0.1)
    data = TensorDataset(torch.randn(50, 4), torch.randn(50, 1))
    loader = DataLoader(data, batch_size=6, shuffle=True, num_workers=workers)
    validation = DataLoader(TensorDataset(torch.randn(12, 4)), batch_size=6)
    forward = model[0].forward
    computed = []
    model[0].forward = lambda x: computed.append(torch.is_grad_enabled()) or forward(x)
    losses = []
    for _ in range(3):
        batches = iter(loader)
        if results:
            results.begin_pass(loader, batches)
        for x, y in batches:
            loss = (model(x) - y).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        with torch.no_grad():
            losses += [model(x).mean().item() for (x,) in validation]
    return losses, sum(computed)


@pytest.mark.parametrize("workers", [0, 1])
def test_later_epochs_skip_the_frozen_layers_and_give_the_same_losses(workers):
    with nbgpudiag.profile() as session:
        expected, calls = losses_of_a_model_with_a_new_head(workers=workers)
    results = FrozenResults(session.run.record.frozen, on_host=False)
    with Patches() as patches:
        results.install(patches.set)
        losses, cached_calls = losses_of_a_model_with_a_new_head(results, workers)
    assert (calls, cached_calls) == (27, 9)
    assert losses == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(("batch", "epochs"), [(24, 8), (3, 2)], ids=["short epochs", "long epochs"])
def test_the_timed_steps_are_hits_and_the_losses_agree(notebook, decisive, monkeypatch, batch, epochs):
    run = profile(notebook, batch, epochs)
    events = []
    has = frozen_results._Store.has
    time_step = StepTimer.__call__

    def look_up(store, rows):
        events.append("hit" if has(store, rows) else "miss")
        return events[-1] == "hit"

    monkeypatch.setattr(frozen_results._Store, "has", look_up)
    monkeypatch.setattr(StepTimer, "__call__", lambda *args: events.append("timed") or time_step(*args))
    weights = notebook["head"].weight.clone()
    experiment = run.what_if(cache_frozen=True)
    assert experiment.same_results is True, experiment.reason
    assert "The loss agrees" in experiment.reason
    assert "after the first" in experiment.reason
    timed = events[events.index("timed") :]  # the changed side runs first
    assert events[0] == "miss"
    assert "hit" in timed
    assert "miss" not in timed
    assert experiment.sketch
    assert not experiment.checked
    assert f"batch_size={batch}" in experiment.code
    assert torch.equal(notebook["head"].weight, weights)


@pytest.mark.parametrize(
    ("also", "epochs", "reason"),
    [
        ("backbone.train()", 4, "BatchNorm layers are in training mode"),
        ("backbone[0].register_forward_hook(lambda *_: None)", 4, "forward hooks"),
        ("backbone.requires_grad_(True)", 4, "No frozen layers were seen"),
        ("", 1, "second epoch"),
    ],
)
def test_it_is_refused_with_the_reason(notebook, also, epochs, reason):
    experiment = profile(notebook, 12, epochs, also).what_if(cache_frozen=True)
    assert experiment.verdict == "refused"
    assert reason in experiment.reason


def test_a_cache_that_fits_nowhere_is_refused(notebook):
    record = profile(notebook).record
    assert CacheFrozen().obstacle(True, record, {}) is None
    cramped = replace(record, machine=replace(record.machine, memory_free_bytes=1000))
    assert "does not fit" in CacheFrozen().obstacle(True, cramped, {})


def test_its_value_is_checked(notebook):
    with pytest.raises(ValueError, match="cache_frozen must be True"):
        profile(notebook, epochs=1).what_if(cache_frozen="yes")
