"""What fits, and what-ifs after a failure, in a real kernel on a small simulated card."""

import os
from contextlib import ExitStack
from unittest import mock

import pytest

from tests.notebook import front_end

pytestmark = [pytest.mark.simulator, pytest.mark.slow]
MB = 2**20
SETUP = """
import nbgpudiag, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from nbgpudiag.sandbox import plan
mock.patch("nbgpudiag.whatif.fitting.short_passes.SCAN_S", 900).start()
in_kernel = mock.patch.object(plan, "kernel_reason", lambda *_: "This test asks for it")
def block():
    return nn.Sequential(nn.Linear(8, 16384), nn.ReLU(), nn.Linear(16384, 8))
def train(loader):
    for x in loader:
        optimizer.zero_grad()
        net(x.cuda()).mean().backward()
        optimizer.step()
"""
# A sample keeps 64 KB in each of six blocks, and the backward pass needs two more such tensors: about 1,950 fit.
MODEL = "net = nn.Sequential(*[block() for _ in range(6)]).cuda()\noptimizer = torch.optim.Adam(net.parameters())"
LOADER = "loader = DataLoader(torch.zeros(8192, 8), batch_size={})"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    (folder / "card").touch()  # the state of a simulated card that this process does not share
    with ExitStack() as stack:
        with mock.patch.dict(os.environ, SIMGPU_MEMORY_MB="1024", SIMGPU_STATE=str(folder / "card")):
            started = stack.enter_context(front_end.started(folder))
        started.check("%load_ext nbgpudiag" + front_end.UNHURRIED)
        started.check(SETUP)
        yield started


@pytest.fixture
def notebook(kernel):
    """Its reruns are inside the kernel, which saves starting a process, until `in_kernel.stop()`."""
    kernel.check(f"in_kernel.start()\n{MODEL}")
    yield kernel
    kernel.check("in_kernel.stop(); torch.cuda.set_per_process_memory_fraction(1.0)")
    kernel.check("net = optimizer = out = old = kept = None; nbgpudiag.free_memory()")


def fail(notebook, cell="train(loader)", batch_size=4096):
    if batch_size:
        notebook.check(LOADER.format(batch_size))
    assert notebook.run(f"%%gpudiag -o run\n{cell}").error == "OutOfMemoryError"


def result(notebook, call):
    notebook.check(f"result = run.{call}")
    fields = "verdict changes reason code checked sketch peak_bytes predicted_peak_bytes accumulation"
    return notebook.value(f"{{name: getattr(result, name) for name in {fields.split()}}}")


def true_peak(notebook, batch_size):
    notebook.check(f"{LOADER.format(batch_size)}\ntorch.cuda.reset_peak_memory_stats()\ntrain(loader)")
    return notebook.value("torch.cuda.max_memory_allocated()")


def test_the_batch_found_after_a_first_step_failed_trains_with_the_predicted_peak(notebook):
    notebook.check("in_kernel.stop()")
    fail(notebook)
    assert "Larger batch" not in notebook.value("[offer.name for offer in run.offers()]")
    found = result(notebook, "fit_batch()")
    assert found["verdict"] == "fits" and found["checked"], found
    size = found["changes"]["batch_size"]
    assert found["code"].startswith(LOADER.format(size)) and "optimizer's step" in found["reason"]
    assert "4 batches of 1,024" in found["accumulation"]
    peak_bytes = true_peak(notebook, size)
    assert found["peak_bytes"] == pytest.approx(peak_bytes, rel=0.05)
    assert found["predicted_peak_bytes"] == pytest.approx(peak_bytes, rel=0.05)
    assert notebook.run(f"{LOADER.format(round(size / 0.8))}\ntrain(loader)").error == "OutOfMemoryError"


def test_leftovers_and_the_processs_limit_take_their_share(notebook):
    notebook.check("torch.cuda.set_per_process_memory_fraction(0.75)\nold = torch.empty(2**26, device='cuda')")
    fail(notebook)
    found = result(notebook, "fit_batch()")
    assert "256 MB that the kernel holds" in found["reason"], found
    assert true_peak(notebook, found["changes"]["batch_size"]) > 0.8 * 768 * MB
    assert notebook.value("torch.cuda.get_per_process_memory_fraction()") == pytest.approx(0.75)


def test_the_cell_is_tried_without_leftovers_which_stay(notebook):
    notebook.check("old = torch.ones(150 * 2**20, device='cuda')")
    fail(notebook, batch_size=1024)
    found = result(notebook, "what_if(**run.offers(edits=True)[0].changes)")
    assert found["verdict"] == "fits" and found["reason"].startswith("Run `del old`, which frees 600 MB"), found
    assert notebook.value("old.is_cuda and old.numel()") == 150 * 2**20


def test_a_failure_before_the_first_step_says_why_the_leftovers_cannot_be_left_out(notebook):
    notebook.check("old = torch.ones(150 * 2**20, device='cuda')")
    fail(notebook, "kept = torch.ones(150 * 2**20, device='cuda')\ntrain(loader)", batch_size=8)
    [(name, refusal)] = notebook.value("[(offer.name, offer.refusal) for offer in run.offers(edits=True)]")
    assert name == "Without leftovers" and "before the first step began" in refusal
    assert notebook.value("run.findings[0].command").startswith("del old")


def test_a_graph_that_a_variable_holds_makes_way_for_the_rerun_and_is_to_be_deleted(notebook):
    notebook.check("in_kernel.stop()")
    cell = "for x in loader:\n    out = net(x.cuda())\n    out.mean().backward()\n    optimizer.step()"
    fail(notebook, cell.replace("out.mean()", "out.repeat(1, 16384).mean()"), batch_size=2200)
    notebook.check("nbgpudiag.free_memory()")
    held_bytes = notebook.value("torch.cuda.memory_allocated()")
    found = result(notebook, "fit_batch()")
    assert "First run `del out`" in found["reason"] and found["peak_bytes"] > 800 * MB, found
    assert notebook.value("torch.cuda.memory_allocated()") == pytest.approx(held_bytes, abs=40 * MB)
    notebook.check("out.mean()\ndel out")


def test_the_rerun_includes_the_longest_sample_evaluation_and_a_late_update(notebook):
    cell = """
for step, x in enumerate(loader, 1):
    net(x.cuda()).mean().backward()
    if step % 6 == 0:
        optimizer.step()
with torch.no_grad():
    for x in DataLoader(torch.zeros(24, 8), batch_size=8):
        net(x.cuda())"""
    notebook.check("rows = [torch.zeros(100 if row == 700 else 2, 8) for row in range(1000)]")
    notebook.check("loader = DataLoader(rows, batch_size=32, collate_fn=nn.utils.rnn.pad_sequence)")
    fail(notebook, cell, batch_size=None)
    found = result(notebook, "fit_batch()")
    assert "the optimizer's step, evaluation and the longest sample" in found["reason"], found
    assert 15 <= found["changes"]["batch_size"] <= 19
    notebook.check(f"{found['code']}\n{cell}")


def test_growth_and_a_sample_that_is_too_large_are_named(notebook):
    cell = "kept = []\nfor x in loader:\n    train([x])\n    kept.append(torch.empty(2**25, device='cuda'))"
    fail(notebook, cell, batch_size=8)
    assert "only puts the error off" in result(notebook, "fit_batch()")["reason"]
    assert notebook.value("[offer.name for offer in run.offers(edits=True)]") == ["Ceiling"]
    assert result(notebook, "what_if(batch_size=4)")["verdict"] == "failed"
    notebook.check("del kept\nloader = DataLoader(torch.zeros(8, 3000, 8), batch_size=4)")
    fail(notebook, batch_size=None)
    found = result(notebook, "fit_batch()")
    assert found["verdict"] == "failed" and "Not even a batch of 1 fits" in found["reason"]


def test_evaluation_fits_under_no_grad(notebook):
    notebook.check(
        "def evaluate(total=0):\n    for x in loader:\n        total += net(x.cuda()).mean()\n    return total"
    )
    fail(notebook, "train([torch.zeros(8, 8)] * 3)\nnet.eval()\nevaluate()", batch_size=512)
    found = result(notebook, "what_if(**run.offers(edits=True)[0].changes)")
    assert found["verdict"] == "fits" and found["code"].startswith("    with torch.no_grad():\n        for x"), found


@pytest.mark.parametrize("change", ["amp=True", "checkpointing=True", "batch_size=1000"])
def test_a_remedy_fits_and_its_code_is_checked(notebook, change):
    fail(notebook, "for x in loader:\n    loss = net(x.cuda()).mean()\n    loss.backward()\n    optimizer.step()", 3000)
    found = result(notebook, f"what_if({change})")
    assert found["verdict"] == "fits" and found["checked"], found
    assert 400 * MB < found["peak_bytes"] < 1024 * MB


def test_a_change_that_is_not_enough_fails_plainly(notebook):
    fail(notebook)
    found = result(notebook, "what_if(batch_size=4000)")
    assert found["verdict"] == "failed" and found["reason"].startswith("The GPU still runs out of memory. It ran out")


def test_expandable_segments_reach_the_rerun_and_no_further(notebook):
    """The simulator has none, so a stand-in keeps the setting, and the cell fails without it."""
    notebook.check("""
from nbgpudiag.runtime import allocator
setting = mock.patch.multiple(
    allocator, set_expandable=lambda on: setattr(allocator, "on", on), is_expandable=lambda: allocator.on, on=False,
    code_for_expandable=lambda on: f"allocator.set_expandable({on})", create=True)
setting.start()""")
    fail(notebook, "for x in loader:\n    train([x[:8] if allocator.is_expandable() else x])")
    found = result(notebook, "what_if(expandable_segments=True)")
    assert found["verdict"] == "fits" and found["checked"], found
    assert notebook.value("allocator.on") is False
    notebook.check("setting.stop()\nexec(allocator.code_for_expandable(True))")
    assert notebook.value("allocator.is_expandable(), allocator.set_expandable(False)")[0] is True


def test_after_a_failure_a_run_that_succeeds_is_offered_more_and_what_ifs_have_their_peak(notebook):
    fail(notebook)
    notebook.check(f"nbgpudiag.free_memory()\n{LOADER.format(256)}")
    notebook.check("%%gpudiag -o run\ntrain(loader)")
    assert ({"batch_size": 1024}, None) in notebook.value("[(one.changes, one.refusal) for one in run.offers()]")
    assert 1500 < result(notebook, "fit_batch()")["changes"]["batch_size"] < 2000
    plain = result(notebook, "what_if(batch_size=1024)")
    recomputed = result(notebook, "what_if(batch_size=1024, checkpointing=True)")
    assert "none to turn off" in result(notebook, "what_if(checkpointing=False)")["reason"]
    assert plain["peak_bytes"] == pytest.approx(true_peak(notebook, 1024), rel=0.1)
    assert recomputed["peak_bytes"] < plain["peak_bytes"] / 2
