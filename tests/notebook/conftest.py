import os

import front_end
import pytest
from browser.servers import old_packages

SETUP = """
%load_ext nbgpudiag
import asyncio, gc, itertools, os, sys, threading, time, weakref
import nbgpudiag, torch
from torch.utils.data import DataLoader
from unittest import mock

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 160
    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.rand(4)

def fresh():
    global model, optimizer, loader
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(Rows(), batch_size=8, shuffle=True)

def step(x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()

torch.set_num_threads(1)
fresh()
"""
# A process takes seconds to start, and the kernel's version matters most to a rerun inside it.
RERUN_IN_KERNEL = "mock.patch('nbgpudiag.sandbox.plan.kernel_reason', lambda *_: 'This test asks for it').start();"


# Colab's shell claims every ImportError, and formats it by itself.
LIKE_COLAB = """
def show_import_error(shell, kind, error, traceback, tb_offset=None):
    shell._showtraceback(kind, error, shell.InteractiveTB.structured_traceback(kind, error, traceback))
get_ipython().set_custom_exc((ImportError,), show_import_error)
"""


@pytest.fixture(scope="session", params=os.environ.get("KERNELS", "new old").split())
def kernel(request, tmp_path_factory, need):
    """A kernel that tests share: "new" has ipykernel 7 and IPython 9, "old" 6 and 8, and "colab" Colab's versions.

    The old one reruns in itself.
    """
    in_front = []
    if request.param == "old":
        in_front.append(old_packages())
    if request.param == "colab":
        in_front.append(need("colab"))
    with front_end.started(tmp_path_factory.mktemp("kernel"), *in_front) as started:
        started.check(SETUP + front_end.UNHURRIED)
        if request.param == "old":
            assert started.value("sys.modules['ipykernel'].version_info[0]") == 6
            started.check(RERUN_IN_KERNEL)
        if request.param == "colab":
            started.check(LIKE_COLAB)
        yield started
