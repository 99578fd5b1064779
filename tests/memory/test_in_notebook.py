"""From an out-of-memory error to a finished training with no restart, in a real kernel on a small simulated card."""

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
layers = [nn.Linear(64, 65536), nn.ReLU(), nn.Linear(65536, 64), nn.Linear(64, 65536), nn.ReLU(), nn.Linear(65536, 1)]
net = nn.Sequential(*layers).cuda()
del layers
optimizer = torch.optim.Adam(net.parameters())
rows = TensorDataset(torch.randn(8192, 64))
def train(batch_size):
    for (x,) in DataLoader(rows, batch_size=batch_size):
        optimizer.zero_grad()
        net(x.cuda()).mean().backward()
        optimizer.step()
"""


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    (folder / "card").touch()  # the state of a simulated card that this process does not share
    with ExitStack() as stack:
        with mock.patch.dict(os.environ, SIMGPU_MEMORY_MB="2048", SIMGPU_STATE=str(folder / "card")):
            started = stack.enter_context(front_end.started(folder))
        started.check("%load_ext nbgpudiag" + front_end.UNHURRIED)
        started.check(f"mock.patch('nbgpudiag.measure.memory.card.NVML_PATIENCE_S', {front_end.PATIENCE_S}).start();")
        shown = shown_by(started.check("%gpudiag --memory"))
        assert "Memory of GPU 0 now" in shown
        assert started.value("__import__('torch').cuda.is_initialized()") is False
        started.check(SETUP)
        yield started


def shown_by(reply):
    return "".join(content["data"]["text/plain"] for kind, content in reply.outputs if kind == "display_data")


def allocated_mb(notebook):
    return notebook.value("torch.cuda.memory_allocated()") / MB


def test_the_button_frees_the_failed_step_of_a_profiled_cell(notebook):
    reply = notebook.run("%%gpudiag -o run\ntrain(4096)")
    assert reply.error == "OutOfMemoryError" and "CUDA out of memory" in reply.traceback
    assert "a batch of 4,096 is too large" in notebook.shown
    assert allocated_mb(notebook) > 1000
    notebook.click("Free memory")
    notebook.until(lambda: "Freed 1 GB" in notebook.shown)
    assert allocated_mb(notebook) < 300
    notebook.check("%%gpudiag -o run\ntrain(1024)")
    assert notebook.value("len(run.steps), run.record.memory.moment") == (8, "peak")


def test_after_a_plain_cell_the_traceback_and_outputs_are_shown_and_freed_but_no_variable(notebook):
    notebook.check("kept = torch.empty(200 * 2**20, dtype=torch.uint8, device='cuda')\nalias = [kept]")
    notebook.check("class Result:\n    def __init__(self): self.x = torch.empty(25 * 2**20, device='cuda')\nResult()")
    notebook.check("'an output that holds nothing'")
    assert notebook.run("train(4096)").error == "OutOfMemoryError"
    shown = " ".join(shown_by(notebook.check("%gpudiag --memory")).split())
    for part in (
        "old tracebacks 1 GB",
        "output history 100 MB",
        "kept 200 MB",
        "weights of net 49 MB",
        "del kept, alias",
    ):
        assert part in shown

    reply = notebook.check("nbgpudiag.free_memory()")
    assert int(reply.values[0]) / MB == pytest.approx(1124, abs=10)
    assert "%debug" in reply.printed and "del kept, alias" in reply.printed
    assert notebook.value("len(kept), 'an output that holds nothing' in Out.values()") == (200 * MB, True)
    notebook.check("del kept, alias")


def test_a_list_that_fills_the_card_is_named_with_its_line(notebook):
    body = (
        "small = nn.Linear(64, 1).cuda()\nx = torch.randn(8, 64, device='cuda')\nkept = []\nfor _ in range(10_000):\n"
    )
    body += "    small(x).mean().backward()\n    kept.append(torch.empty(2**20, device='cuda'))"
    assert notebook.run(f"%%gpudiag -o run\n{body}").error == "OutOfMemoryError"
    title, line = notebook.value("run.findings[0].title, run.findings[0].location.source")
    assert "kept keeps growing" in title and line.startswith("kept.append")
    notebook.check("del kept\nnbgpudiag.free_memory()")
    assert allocated_mb(notebook) < 300


def test_a_cell_that_builds_its_model_again_is_told_of_the_old_one(notebook):
    body = "big = nn.Linear(16384, 16384, device='cuda')"
    notebook.check(body)
    assert notebook.run(f"%%gpudiag -o run\n{body}").error == "OutOfMemoryError"
    assert notebook.value("run.findings[0].command").startswith("del big")
    notebook.check(notebook.value("run.findings[0].command"))
    notebook.check(f"{body}\ndel big")


def test_an_error_that_was_debugged_is_freed_too(notebook):
    assert notebook.run("train(4096)").error == "OutOfMemoryError"
    notebook.check("with mock.patch('builtins.input', lambda *_: 'quit'):\n    %debug")
    notebook.check("nbgpudiag.free_memory()")
    assert allocated_mb(notebook) < 300
