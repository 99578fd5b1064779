"""A shell in this process, in an empty folder, with reruns cut short wherever their timing is not the subject."""

import atexit
import gc
import multiprocessing.util
import os
import sys
import tempfile
import textwrap

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from nbgpudiag.sandbox import plan
from nbgpudiag.sandbox.process import landlock
from nbgpudiag.whatif import experiment, interval, keep_check, time_limit, trials

pytest.register_assert_rewrite("fingerprints")

PLACES = ("process", "no-landlock", "kernel")
PRELUDE = """
import copy, csv, glob, itertools, json, logging, os, random, shutil, threading, time
from pathlib import Path
import numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0), np.random.seed(0), random.seed(0)
data = TensorDataset(torch.randn(96, 4), torch.randn(96, 1))
loader = DataLoader(data, batch_size=4, shuffle=True)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)).to(DEVICE)
optimizer = torch.optim.Adam(model.parameters())

def step(x, y):
    loss = (model(x.to(DEVICE)) - y.to(DEVICE)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss
"""


class Notebook:
    prelude = PRELUDE

    def __init__(self, shell):
        self.shell, self.variables = shell, shell.user_ns

    def __getitem__(self, name):
        return self.variables[name]

    def run(self, source):
        self.shell.run_cell(textwrap.dedent(source), store_history=True).raise_error()

    def profile(self, source, options=""):
        self.run(f"%%gpudiag -o run --no-panel {options}\n{textwrap.dedent(source)}")
        return self["run"]

    def loop(self, setup="", each="pass", before="", after=""):
        """Profile a plain training loop that also does `each` in every step."""
        self.run(setup)
        body = textwrap.indent(textwrap.dedent(each), "    ")
        loop = f"for i, (x, y) in enumerate(loader):\n    loss = step(x, y)\n{body}"
        return self.profile("\n".join((textwrap.dedent(before), loop, textwrap.dedent(after))))


@pytest.fixture
def notebook(request, tmp_path, tmp_path_factory, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path_factory.getbasetemp() / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.syspath_prepend(folder)
    InteractiveShell.clear_instance()
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    atexit.unregister(shell.atexit_operations)  # each of some hundred shells would collect all garbage again
    shell.user_ns["DEVICE"] = "cuda" if request.node.get_closest_marker("gpu") else "cpu"
    gc.freeze()  # a what-if collects garbage, and need not look through all that other tests have imported
    made = Notebook(shell)
    made.run("%load_ext nbgpudiag\n" + PRELUDE)
    yield made
    made.run("%unload_ext nbgpudiag")
    gc.unfreeze()
    shell.user_ns.clear()
    InteractiveShell.clear_instance()


def pytest_generate_tests(metafunc):
    """A process takes seconds to start, so a test runs in the kernel unless its `places` marker names others.

    ALL_PLACES adds the marker's `extra` places, which by default are all the rest.
    """
    if "place" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("places", default=pytest.mark.places("kernel").mark)
    places = set(marker.args)
    if os.environ.get("ALL_PLACES"):
        places.update(marker.kwargs.get("extra", PLACES))
    cases = [pytest.param(name, marks=[] if name == "kernel" else [pytest.mark.slow]) for name in PLACES]
    metafunc.parametrize("place", [case for case in cases if case.values[0] in places], indirect=True)


@pytest.fixture
def place(request, monkeypatch):
    """Where reruns happen: in a confined process, in one on a system without Landlock, or inside the kernel."""
    if request.param == "kernel":
        monkeypatch.setattr(plan, "kernel_reason", lambda *_: "This test asks for it")
    elif request.param == "no-landlock":
        monkeypatch.setattr(landlock, "version", lambda: 0)
    return request.param


@pytest.fixture
def temporary_folder(monkeypatch):
    """An empty TMPDIR, with a short path, in which the reruns' scratch folders can be watched."""
    multiprocessing.util.get_temp_dir()  # it is made once in a process, and must not be in a folder that goes
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield folder


@pytest.fixture
def quick(monkeypatch, place):
    """One round of about a dozen steps a side, with all the time that a busy machine needs.

    Its verdict is left to chance, so the code to keep, whose check reruns the cell after `faster`, is left out.
    """
    monkeypatch.setattr(experiment, "with_checked_code", lambda runner, measured, most_s: measured)
    monkeypatch.setattr(experiment, "MOST_ROUNDS", 1)
    monkeypatch.setattr(time_limit, "CLICK_S", 900)
    monkeypatch.setattr(trials, "COPYING_S", 0.1)
    monkeypatch.setattr(trials, "WARM_UP_S", 0)
    monkeypatch.setattr(trials, "WINDOW_S", 0)


@pytest.fixture
def decisive(quick, monkeypatch):
    """Every comparison says `faster`, with the speed-up that was measured, and all code is as fast as that."""
    monkeypatch.setattr(interval.Estimate, "verdict", "faster")
    monkeypatch.setattr(experiment, "with_checked_code", keep_check.with_checked_code)
    monkeypatch.setattr(keep_check, "ABOUT_AS_FAST", 0)
