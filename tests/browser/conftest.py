import sys
from pathlib import Path

import pytest
import tabs
from servers import Server


@pytest.fixture(scope="module")
def browser(need):
    with tabs.chromium(need("chromium")) as started:
        yield started


@pytest.fixture(scope="module")
def firefox(need):
    with tabs.firefox(need("firefox")) as started:
        yield started


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("lab")).jupyter(
        Path(sys.executable).with_name("jupyter-lab"), "lab/tree"
    ) as up:
        yield up
