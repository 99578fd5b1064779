from pathlib import Path

import front_end
import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def notebook(request, tmp_path_factory):
    """A real kernel for one test file, in which that file's SETUP has run."""
    with front_end.started(tmp_path_factory.mktemp("kernel"), HERE) as started:
        started.check(request.module.SETUP)
        yield started
