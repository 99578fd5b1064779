"""What is learned about the user's program, and that learning it changes nothing."""

import gc
import signal
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from under_load import join_profiler_threads, repeat_until_sampled

import nbgpudiag

X, Y = torch.randn(80, 4), torch.randn(80, 1)


def in_place(model, x, y, rows):
    kept = torch.zeros(8, 4)
    kept[:].copy_(x)
    return model(kept)


def by_assignment(model, x, y, rows):
    BUFFER[:] = x
    return model(BUFFER)


BUFFER, SCRIPTED = torch.zeros(8, 4), torch.jit.CompilationUnit("def double(x):\n    return 2 * x\n").double
LOSSES = {
    "whole table": (True, lambda model, x, y, rows: model(X) - Y),
    "old batch of the same shape": (True, lambda model, x, y, rows: model(X[:8, :].clone()) - Y[:8, :]),
    "only converted and measured": (True, lambda model, x, y, rows: [x.double(), len(y), model(X)][2] / x.shape[0]),
    "rows as indices": (False, lambda model, x, y, rows: model(X[rows])),
    "only in the loss": (False, lambda model, x, y, rows: model(X)[rows] - y),
    "through numpy": (False, lambda model, x, y, rows: model(torch.tensor(x.numpy()))),
    "through a list": (False, lambda model, x, y, rows: model(X[rows.tolist()])),
    "through a buffer": (False, in_place),
    "through an old buffer": (False, by_assignment),
    "as a Variable": (False, lambda model, x, y, rows: model(torch.autograd.Variable(x))),
    "as a FloatTensor": (False, lambda model, x, y, rows: model(torch.FloatTensor(x) / 255)),
    "through a scripted function": (False, lambda model, x, y, rows: model(SCRIPTED(x))),
}


@pytest.mark.parametrize("name", LOSSES)
def test_unused_batches(name):
    (unused, loss), model = LOSSES[name], nn.Linear(4, 1)
    with nbgpudiag.profile() as session:
        for batch in DataLoader(TensorDataset(X, Y, torch.arange(80)), 8):
            loss(model, *batch).sum().backward()
    assert (session.run.findings[0].id == "unused-batch") == unused
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("sampler", ["timer", "thread"])
def test_a_line_without_a_call_gets_its_own_time(sampler):
    """Python handles the timer's signal at the next call, so on its own the timer would never name this line."""
    table = torch.randn(200_000, 32)
    rows = torch.randperm(200_000)
    model = nn.Linear(32, 1)

    def step():
        shuffled = table[rows]
        batch = shuffled.narrow(0, 0, 4)
        model(batch).sum().backward()

    with nbgpudiag.profile(sampler=sampler) as session:
        repeat_until_sampled(step, "shuffled = table[rows]")
    assert "shuffled = table[rows]" in list(session.run.lines.source)
    assert any("from a thread" in note for note in session.run.record.notes) == (sampler == "thread")


def test_anomaly_detection_is_found_with_its_line():
    with nbgpudiag.profile() as session, torch.autograd.set_detect_anomaly(True):
        nn.Linear(4, 1)(X).sum().backward()
    first = session.run.findings[0]
    assert first.id == "debug-mode"
    assert "set_detect_anomaly(True)" in first.location.source


def test_weights_are_bit_identical_and_nothing_remains():
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters())
        for x, y in [*DataLoader(TensorDataset(X, Y), 8, shuffle=True, num_workers=1)] * 3:
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        return [*model.parameters(), torch.rand(1)]

    def state():
        join_profiler_threads()
        owners = (torch.Tensor, nn.Module, DataLoader, torch.autograd, torch.autograd.profiler.record_function)
        handlers = [signal.getsignal(number) for number in (signal.SIGURG, signal.SIGALRM)]
        ours = [thread for thread in threading.enumerate() if "nbgpudiag" in thread.name]
        return [dict(vars(owner)) for owner in owners], nn.Module.__call__.__code__, handlers, ours

    plain, before = train(), state()
    with nbgpudiag.profile():
        profiled = train()
    assert all(map(torch.equal, plain, profiled))
    assert state() == before


def test_a_finished_run_keeps_nothing_of_the_program_alive():
    model, loader = nn.Linear(4, 1), DataLoader(X.clone(), 8)
    with nbgpudiag.profile() as session:
        for x in loader:
            model(x).sum().backward()
    references = [weakref.ref(thing) for thing in (model, loader, loader.dataset, x)]
    del model, loader, x
    join_profiler_threads()
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
    assert len(session.run.steps) == 10


@pytest.mark.gpu
def test_tensor_subclasses_and_lazy_modules_move_as_usual():
    from torchvision import tv_tensors

    torch.zeros(1, device="cuda")
    with nbgpudiag.profile():
        mask, lazy = tv_tensors.Mask(torch.zeros(2, 2)).to("cuda"), nn.LazyLinear(2).to("cuda")
        assert lazy(mask).is_cuda
    assert type(mask) is tv_tensors.Mask


@pytest.mark.parametrize("options", [{"steps": 0}, {"steps": 1.5}, {"seconds": float("nan")}, {"sampler": "dice"}])
def test_bad_options_name_themselves(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        nbgpudiag.profile(**options)
