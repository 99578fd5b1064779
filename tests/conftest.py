"""Markers and fixtures that all test folders share. docs/testing.md describes them."""

import multiprocessing
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
import simulator
import slowfs

HUB = Path(__file__).resolve().parents[1] / ".venv-hub"
NEEDS = {
    "cc": lambda: shutil.which("cc"),
    "chromium": lambda: shutil.which("chromium") or shutil.which("chromium-browser"),
    "fuse": slowfs.usable,
    "hub": lambda: (HUB / "installed").exists() and HUB,
    "npm": lambda: shutil.which("npm"),
}
SLOW_FIXTURES = {"browser", "kernel"}  # a test that uses one is marked slow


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
    config.addinivalue_line("markers", "places(*names, only=False): where a test's reruns happen")
    config.addinivalue_line("markers", "frameworks: needs the libraries of `make test-frameworks`")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("simulator"):
            item.add_marker("gpu")
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if simulator.present() or not item.get_closest_marker("gpu"):
        return
    import torch

    if item.get_closest_marker("simulator") or not torch.cuda.is_available():
        lack("the simulated GPU (Linux and a C compiler): run pytest under tests/simgpu/simgpu")


@pytest.fixture(scope="session")
def need():
    """`need("chromium")` gives the program's path ("hub": the server's environment), or skips the test."""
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
