import builtins
import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

SETUP = """%load_ext nbgpudiag
import contextlib, numpy as np, torch
from torch.utils.data import DataLoader
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
loader = DataLoader(torch.randn(80, 4), batch_size=4)
def step(x):
    loss = model(x).square().mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """An IPython shell in an empty folder, with a small model, a loader and `step(x)`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.run_cell(SETUP).raise_error()
    yield shell
    shell.run_cell("%unload_ext nbgpudiag")
    shell.cleanup()
    InteractiveShell.clear_instance()
    vars(builtins).pop("get_ipython", None)
