"""`make gpu-check` goes on after any failure, keeps what it has found, and adds to its report."""

import os
import signal
import subprocess
import sys
import time
import zipfile

import psutil
import pytest
from under_load import wait_until

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check import report
from benchmarks.gpu_check.parts import PARTS, gpu_tests, steps_of
from benchmarks.gpu_check.results import ROOT, Results
from benchmarks.gpu_check.steps import Step, run_steps

PATIENCE_S = 600  # only a hang takes this long
# Stands in for the Python of a part. Its arguments end with the part, its folder and the deadline.
FAKE_PART = """
import sys
from benchmarks.gpu_check.results import Results
part, folder, _ = sys.argv[-3:]
Results(folder).check("a | b", True, "<{label}>\\nsecond line")
Results(folder).folder.joinpath("{label}.run.json").touch()
if part == "trace":
    raise ValueError("planted fault")
"""
SOME_TESTS = """
import pytest
pytestmark = pytest.mark.gpu
def test_passes(): pass
def test_fails(): assert 1 == 2
def test_lacks_a_package(): import no_such_package
def test_skips(): pytest.skip("no reason")
@pytest.mark.simulator
def test_needs_the_simulator(): pass
"""


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path)


def run_command(monkeypatch, out, *parts, label="first", simulated=False):
    python = (sys.executable, "-c", FAKE_PART.format(label=label))
    description = {"simulated": simulated, "machine": {"Card": f"{label} card"}}
    monkeypatch.setattr(command, "find_gpu", lambda: (python, description))
    return command.main([*parts, "--out", str(out)])


def test_steps_go_on_after_an_error_a_crash_and_a_missing_package(results):
    steps = [
        Step("raises", lambda _: 1 / 0),
        Step("crashes", lambda _: os.kill(os.getpid(), signal.SIGKILL)),
        Step("lacks a package", lambda _: __import__("no_such_package")),
        Step("lacks a module of ours", lambda _: __import__("nbgpudiag.no_such_module")),
        Step("works", lambda results: results.check("its check", True, "7 ms")),
    ]
    run_steps(steps, results, time.time() + PATIENCE_S)
    assert results.read() == [
        ("raises", "failed", "ZeroDivisionError: division by zero"),
        ("crashes", "failed", "its process ended with status -9"),
        ("lacks a package", "skipped", "needs the package `no_such_package`"),
        ("lacks a module of ours", "failed", "ModuleNotFoundError: No module named 'nbgpudiag.no_such_module'"),
        ("its check", "passed", "7 ms"),
    ]


def test_a_step_that_hangs_is_ended_with_its_processes_and_keeps_its_results(results, monkeypatch):
    def hang(results):
        process = subprocess.Popen(["sleep", str(PATIENCE_S)], start_new_session=True)
        results.check("before the hang", True, process.pid)
        process.wait()

    def time_out(_process, _limit_s):
        """The limit passes as soon as the step hangs."""
        monkeypatch.undo()
        wait_until(results.read)
        raise psutil.TimeoutExpired(0)

    monkeypatch.setattr(psutil.Process, "wait", time_out)
    run_steps([Step("hangs", hang, limit_s=9)], results, time.time() + PATIENCE_S)
    found, ended = results.read()
    assert ended == ("hangs", "failed", "was ended after 9 s")

    def has_ended():
        try:
            return psutil.Process(int(found.detail)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


def test_the_deadline_cuts_a_step_short_and_the_rest_are_named(results):
    run_steps([Step("hangs", lambda _: time.sleep(PATIENCE_S))] * 2, results, time.time() + 0.1)
    assert results.read()[-1] == ("hangs", "skipped", "the part's time was used up")


@pytest.mark.slow
def test_parts_add_to_one_report_and_one_archive(tmp_path, monkeypatch):
    assert run_command(monkeypatch, tmp_path, "trace", "nvml") == 1
    first = (tmp_path / "report.md").read_text()
    assert first.startswith("# GPU check on a real card\n")
    assert "ValueError: planted fault Status 1." in first

    assert run_command(monkeypatch, tmp_path, "nvml", label="second", simulated=True) == 0
    text = (tmp_path / "report.md").read_text()
    assert text.startswith("# GPU check on a real card, but on the SIMULATED GPU for nvml\n")
    assert "| trace | 1 passed, 1 failed, 0 skipped |" in text
    assert "| nvml | 1 passed, 0 failed, 0 skipped |" in text
    assert "| parking | not run |" in text
    assert "| Card | first card |" in text and "| Card | second card |" in text
    assert r"| a \| b | passed | \<second> second line |" in text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["recordings.zip", "report.md"]
    with zipfile.ZipFile(tmp_path / "recordings.zip") as archive:
        runs = sorted(name for name in archive.namelist() if name.endswith(".run.json"))
    assert runs == ["nvml/second.run.json", "trace/first.run.json"]


@pytest.mark.parametrize("name", ["report.md", "recordings.zip"])
def test_a_file_of_the_users_is_not_replaced(name, tmp_path, monkeypatch, capsys):
    (tmp_path / name).write_text("mine")
    with pytest.raises(SystemExit):
        run_command(monkeypatch, tmp_path, "nvml")
    assert "did not write" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"


def test_an_unknown_part_is_refused(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run_command(monkeypatch, tmp_path, "parkign")
    assert "no such part: parkign" in capsys.readouterr().err


def test_every_part_has_steps_and_every_file_of_gpu_tests_is_in_one():
    names = {part: [step.name for step in steps_of(part)] for part in PARTS}
    assert all(names.values())
    of_tests = sorted(name for part in PARTS if part.startswith("tests-") for name in names[part])
    assert of_tests == sorted(f"`{path}`" for path in gpu_tests.files())
    assert "`tests/memory/test_owners.py`" in of_tests
    assert not any("browser" in name for name in of_tests)


def run_in_new_pytest(path, results):
    source = "import sys; from benchmarks.gpu_check import results; from benchmarks.gpu_check.parts import gpu_tests\n"
    source += "gpu_tests.run_file(sys.argv[1], results.Results(sys.argv[2]))"
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    subprocess.run([sys.executable, "-c", source, path, results.folder], cwd=ROOT, env=environment, check=True)


@pytest.mark.slow
def test_each_test_gets_a_result_and_a_missing_package_is_a_skip(results, tmp_path):
    (tmp_path / "test_some.py").write_text(SOME_TESTS)
    run_in_new_pytest(tmp_path / "test_some.py", results)
    (tmp_path / "conftest.py").write_text("import no_such_shell")
    run_in_new_pytest(tmp_path / "test_some.py", results)
    assert report.tally(results) == "1 passed, 1 failed, 3 skipped"
    assert [result.detail for result in results.read()[1:]] == [
        "assert 1 == 2",
        "needs the package `no_such_package`",
        "no reason",
        "needs the package `no_such_shell`",
    ]
