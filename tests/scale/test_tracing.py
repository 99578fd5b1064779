"""`run.trace()` in a real kernel. The simulated GPU has no CUPTI, so there it must say so."""

import pytest

pytestmark = pytest.mark.slow
SETUP = """
%load_ext nbgpudiag
import gzip, json, pathlib, unittest.mock
import nbgpudiag, torch
torch.set_num_threads(1)
# The time limit of a trace is not under test, and a busy machine could reach it.
unittest.mock.patch("nbgpudiag.whatif.tracing.PROFILER_START_S", 600).start()

def prepare(device, batches=30):
    global model, optimizer, loader, losses
    model = torch.nn.Linear(64, 1).to(device)
    optimizer, losses = torch.optim.Adam(model.parameters()), []
    loader = torch.utils.data.DataLoader(torch.randn(8 * batches, 64), 8)
"""
CELL = """
for rows in loader:
    optimizer.zero_grad()
    loss = model(rows.to(model.weight.device)).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    pathlib.Path("log").write_text(str(len(losses)))
"""


def profile(notebook, device="cpu", batches=30, options="--no-panel", cell=CELL):
    notebook.check(f"prepare({device!r}, {batches})")
    notebook.check(f"%%gpudiag -o run {options}{cell}")


def test_a_trace_changes_nothing_and_can_be_exported(notebook):
    profile(notebook)
    assert "call run.trace() first" in notebook.run("run.save_trace('trace.json')").traceback
    notebook.check("weights, state = model.weight.clone(), torch.get_rng_state()")
    assert notebook.check("run.trace(steps=4);").printed == ""
    assert notebook.value("torch.equal(weights, model.weight) and torch.equal(state, torch.get_rng_state())")
    assert notebook.value("len(losses), open('log').read(), torch.autograd._profiler_enabled()") == (30, "30", False)
    assert notebook.value("run.record.kernels.steps, len(run.kernels)") == (4, 0)
    assert "ran on the CPU" in notebook.value("run.kernels.attrs['note']")
    assert notebook.value("{op.name: op.count for op in run.record.kernels.operators}")["aten::linear"] == 4
    notebook.check("run.save_trace('trace.json'), run.save_trace('trace.json.gz')")
    assert notebook.value("json.load(open('trace.json')) == json.load(gzip.open('trace.json.gz'))")
    assert notebook.value("len(nbgpudiag.load('trace.json.gz').steps)") == 4
    assert notebook.value("nbgpudiag.load(run.save('run.json')).record.kernels == run.record.kernels")


def test_a_short_cell_is_traced_as_far_as_it_goes(notebook):
    profile(notebook, batches=5)
    notebook.check("run.trace()")
    assert notebook.value("run.record.kernels.steps") >= 2


@pytest.mark.parametrize(
    ("batches", "code", "reason"),
    [
        (1, "run.trace()", "too few steps"),
        (30, "run.trace(steps=0)", "from 1 to 200"),
        (30, "with torch.profiler.profile():\n    run.trace()", "already on"),
        (30, "nbgpudiag.load(run.save('run.json')).trace()", "no cell to rerun"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_the_reason(notebook, batches, code, reason):
    profile(notebook, batches=batches)
    assert reason in notebook.run(code).traceback.splitlines()[-1]
    assert notebook.value("run.record.kernels, len(losses), torch.autograd._profiler_enabled()") == (
        None,
        batches,
        False,
    )


@pytest.mark.gpu
def test_the_button_shows_kernels_or_says_why_there_are_none(notebook):
    profile(notebook, "cuda", options="")
    before = notebook.value("(run.gpu_utilization,)")
    notebook.click("Trace kernels")
    notebook.until(lambda: "Top kernels" in notebook.shown or "does not mean that the GPU was idle" in notebook.shown)
    count, busy_s, missing = notebook.value("len(run.kernels), run.record.kernels.busy_s, run.record.kernels.missing")
    assert (count, busy_s, "CUPTI" in missing) == (0, None, True) if missing else count > 3 and busy_s > 0
    assert notebook.value("(run.gpu_utilization,)") == before
    assert notebook.value("len(losses)") == 30
