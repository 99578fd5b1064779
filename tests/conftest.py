"""Markers and fixtures that all test folders share. docs/testing.md describes them."""

import multiprocessing
import os
import shlex
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import simulator
import slowfs

TESTS = Path(__file__).resolve().parent
HUB = TESTS.parent / ".venv-hub"
COLAB = TESTS.parent / ".venv-colab"
NEEDS = {
    "cc": lambda: shutil.which("cc"),
    "chromium": lambda: shutil.which("chromium") or shutil.which("chromium-browser"),
    "colab": lambda: (COLAB / "installed").exists() and COLAB / "site-packages",
    "firefox": lambda: shutil.which("firefox-esr") or shutil.which("firefox"),
    "fuse": slowfs.usable,
    "hub": lambda: (HUB / "installed").exists() and HUB,
    "npm": lambda: shutil.which("npm"),
}
SLOW_FIXTURES = {"browser", "firefox", "kernel"}  # a test that uses one is marked slow
# These take minutes, so they start first. Other files follow, and the many short what-if tests fill the end.
# Those also come last because a rerun inside the test's process leaves an audit hook and large imports there.
FIRST = ("browser/", "whatif/test_gpu_room.py", "notebook/", "test_notebooks.py", "compat/")
LAST = ("whatif/",)
# Their tests share no fixture, so any worker may take any one. Every other file stays with one worker.
INDEPENDENT = ("whatif/", "test_notebooks.py")

# Workers and the processes that they start share the cores, and PyTorch's threads spin while they wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def lack(what):
    """CI has everything, so there a skip would hide tests that never ran."""
    if os.environ.get("CI"):
        pytest.fail(f"needs {what}", pytrace=False)
    pytest.skip(f"needs {what}")


def pytest_configure(config):
    multiprocessing.set_start_method("fork")  # the default until Python 3.14; tests of the others name them
    config.addinivalue_line("markers", "gpu: runs on a real card where there is one, and else on the simulated one")
    config.addinivalue_line("markers", "simulator: needs the simulated GPU's faults or counters; implies gpu")
    config.addinivalue_line("markers", "slow: starts a kernel, a browser or a Python process, or takes over 1.5 s")
    config.addinivalue_line("markers", "places(*names, extra=None): where a test's reruns happen")
    config.addinivalue_line("markers", "frameworks: needs the libraries of `make test-frameworks`")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    """Give each worker a simulated GPU of its own, so that no test sees another's load, memory or processes."""
    if simulator.present():
        for spec in specs:
            spec.python = shlex.join([sys.executable, str(TESTS / "simgpu" / "simgpu"), sys.executable])


def file_of(item):
    return item.path.relative_to(TESTS).as_posix()


def worker_group(item):
    """Tests of one group run on one worker. None for a test that any worker may take."""
    if "notebook/" in file_of(item) and "kernel" in item.fixturenames:
        return f"{item.callspec.params['kernel']}-kernel"
    if file_of(item).startswith(INDEPENDENT):
        return None
    return file_of(item)


def start_order(item):
    for position, prefix in enumerate(FIRST):
        if file_of(item).startswith(prefix):
            return position
    if not file_of(item).startswith(LAST):
        return len(FIRST)
    return len(FIRST) + (1 if item.get_closest_marker("slow") else 2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("simulator"):
            item.add_marker("gpu")
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
        group = worker_group(item)
        if group and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=start_order)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if simulator.present() or not item.get_closest_marker("gpu"):
        return
    import torch

    if item.get_closest_marker("simulator") or not torch.cuda.is_available():
        lack("the simulated GPU (Linux and a C compiler): run pytest under tests/simgpu/simgpu")


@pytest.fixture(scope="session")
def need():
    """`need("chromium")` gives the program's path (for "hub" and "colab", a folder), or skips the test."""
    return lambda name: NEEDS[name]() or lack(name)


@pytest.fixture
def slow_mount(need, tmp_path_factory):
    """`slow_mount(folder, ms)` gives a read-only FUSE view of the folder, in which every open takes `ms`."""
    need("fuse")
    with ExitStack() as mounts:

        def mount(source_folder, ms, once=False, read_ms=0):
            return mounts.enter_context(
                slowfs.mounted(source_folder, tmp_path_factory.mktemp("slow"), ms, once, read_ms)
            )

        yield mount


@pytest.fixture(scope="session")
def simgpu_total():
    """`simgpu_total("kernel_ns")`; also "kernels", "syncs" and "blocked_ns"."""
    return simulator.total
