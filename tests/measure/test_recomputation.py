"""The time and the memory of activation checkpointing, against what is known of real loops."""

import time

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from nbgpudiag.measure.recorder import Recorder
from nbgpudiag.runtime import checkpoints

WIDTH, HIDDEN, ROWS = 16, 512, 256
SHOWS_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "data")


def make_blocks(device="cpu"):
    torch.manual_seed(0)
    layers = [[nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Dropout(), nn.Linear(HIDDEN, WIDTH)] for _ in range(4)]
    return nn.Sequential(*[nn.Sequential(*block) for block in layers]).to(device)


def one_by_one(reentrant):
    def forward(blocks, x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    return forward


def in_segments(blocks, x):
    return checkpoint_sequential(blocks, 4, x, use_reentrant=False)


def wrapped(blocks, x):
    return checkpoint_wrapper(blocks)(x)


def train(forward, blocks, rows=(ROWS,) * 8, device="cpu"):
    for count in rows:
        forward(blocks, torch.ones(count, WIDTH, device=device, requires_grad=True)).sum().backward()


def profiled(*args, **options):
    with Recorder() as recorder:
        train(*args, **options)
    assert not [note for note in recorder.record.notes if "checkpointing" in note or "probe" in note]
    return recorder.record.recomputation


@pytest.mark.parametrize(
    ("forward", "count", "blocks"),
    [(one_by_one(False), 4, 4), (one_by_one(True), 4, 4), (in_segments, 3, 3), (wrapped, 1, 4)],
    ids=["non-reentrant", "reentrant", "segments", "wrapper"],
)
def test_every_kind_is_seen_with_what_it_saves(forward, count, blocks, request):
    if request.node.callspec.id == "reentrant" and not SHOWS_SAVED_TENSORS:
        pytest.skip("this PyTorch does not show what a graph has saved")
    found = profiled(forward, make_blocks())
    assert found.checkpoints == count
    # A block keeps the input of its GELU, and the mask and the result of its dropout.
    assert found.saved_bytes == pytest.approx(blocks * 3 * ROWS * HIDDEN * 4, rel=0.05)
    assert "checkpoint" in found.called_at[0].source


def test_a_late_large_batch_sets_the_memory():
    usual = profiled(one_by_one(False), make_blocks())
    with_large = profiled(one_by_one(False), make_blocks(), rows=[ROWS] * 20 + [3 * ROWS, ROWS])
    assert with_large.saved_bytes == pytest.approx(3 * usual.saved_bytes, rel=0.05)


def test_the_time_is_that_of_the_repeated_part():
    layer = nn.Linear(WIDTH, WIDTH)
    slept = []

    def slow(x):
        began = time.perf_counter()
        time.sleep(0.01)
        slept.append(time.perf_counter() - began)
        return layer(x).tanh()

    found = profiled(lambda _, x: checkpoint(slow, x, use_reentrant=False), None)
    assert min(slept) <= found.step_s < 2 * max(slept)


def test_checkpoints_without_a_backward_pass_are_no_recomputation():
    blocks = make_blocks()
    with Recorder() as recorder, torch.no_grad():
        for _ in range(8):
            in_segments(blocks, torch.ones(2, WIDTH))
    assert recorder.record.recomputation is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_and_pytorch_are_as_they_were(reentrant):
    points = [checkpoints.NON_REENTRANT, checkpoints.REENTRANT, checkpoints.RECOMPUTATION_ENDS]
    before = [vars(owner).get(name) for owner, name in points]
    train(one_by_one(reentrant), plain := make_blocks())
    profiled(one_by_one(reentrant), watched := make_blocks())
    assert all(torch.equal(one.grad, other.grad) for one, other in zip(plain.parameters(), watched.parameters()))
    assert [vars(owner).get(name) for owner, name in points] == before


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_estimate_covers_what_the_plain_loop_keeps(reentrant):
    blocks = make_blocks("cuda")
    found = profiled(one_by_one(reentrant), blocks, device="cuda")
    start_bytes = torch.cuda.memory_allocated()
    output = blocks(torch.ones(ROWS, WIDTH, device="cuda", requires_grad=True))
    kept_bytes = torch.cuda.memory_allocated() - start_bytes - output.nbytes
    assert 0.95 * kept_bytes <= found.saved_bytes <= 1.5 * kept_bytes
