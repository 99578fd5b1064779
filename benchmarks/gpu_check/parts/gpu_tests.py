"""The tests marked `gpu` that need neither a browser nor the simulator, with a step for each file."""

import io
import os
from contextlib import redirect_stderr
from functools import partial

from benchmarks.gpu_check.results import ROOT
from benchmarks.gpu_check.steps import Step

FILE_LIMIT_S = 300
# Without the project's own options, which need pytest-xdist.
OPTIONS = ("-o", "addopts=", "-p", "no:cacheprovider", "-v", "--tb=short", "-m", "gpu and not simulator")


class Reporter:
    """A plugin of pytest's that adds each test's result as soon as there is one."""

    def __init__(self, results):
        self._results = results

    def pytest_collectreport(self, report):
        if not report.passed:
            self._add(report)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._add(report)

    def _add(self, report):
        name = f"`{report.nodeid}`"
        if report.passed:
            self._results.check(name, True, f"{report.duration:.1f} s")
        elif hasattr(report, "wasxfail"):
            self._results.skip(name, f"is expected to fail: {report.wasxfail}")
        elif report.skipped:
            _file, _line, reason = report.longrepr
            self._results.skip(name, reason.removeprefix("Skipped: "))
        else:
            print(report.longreprtext)  # pytest does so only at its end, which it may not reach
            crash = getattr(report.longrepr, "reprcrash", None)
            self._results.error(name, report.longreprtext, summary=crash and crash.message)


def run_file(path, results):
    import pytest

    os.chdir(ROOT)
    with redirect_stderr(io.StringIO()) as errors:
        status = pytest.main([*OPTIONS, str(path)], plugins=[Reporter(results)])
    if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):  # such as a conftest's import
        results.error(f"`{path}`", f"{errors.getvalue()}\npytest ended with {status.name}.")


def files():
    """The files that may have such tests, from the project's root."""
    paths = sorted(path for path in (ROOT / "tests").rglob("test_*.py") if "mark.gpu" in path.read_text())
    return [path.relative_to(ROOT) for path in paths if path.parent.name not in ("browser", "gpu_check")]


def steps(index, count):
    """Every `count`th file, so that the slow ones of a folder are spread over all parts."""
    return [Step(f"`{path}`", partial(run_file, path), FILE_LIMIT_S) for path in files()[index::count]]
