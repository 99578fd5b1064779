"""Comparisons of files, on the command line, and as they are shown."""

import json
import runpy
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from made_up_steps import make_run

import nbgpudiag
from nbgpudiag.cli.command import main
from nbgpudiag.present import text

TESTS = Path(__file__).parents[1]
SAVED = TESTS / "compat" / "saved"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_run([0.1] * 30, data=0.6).save("slow.json")
    make_run([0.05] * 30, data=0.2).save("fast.json")
    make_run([0.052] * 30).save("nearly.json")
    make_run([]).save("no-steps.json")
    Path("other.json").write_text("{}")


def status_of(line):
    try:
        return main(line.split())
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize(
    ("line", "status", "says"),
    [
        ("slow.json fast.json", 0, "2.0× faster than before; loading fell from 60 to 10 ms a step"),
        ("fast.json slow.json", 0, "2.0× slower than before; loading rose from 10 to 60 ms a step"),
        ("fast.json slow.json --fail-if-slower 10", 1, "a sample takes 100.0 % longer, and the limit is 10 %"),
        ("fast.json slow.json --fail-if-slower 0", 1, "Failed"),
        ("fast.json slow.json --fail-if-slower 120%", 0, "Passed"),
        ("slow.json fast.json --fail-if-slower 10", 0, "Passed"),
        ("fast.json nearly.json --fail-if-slower 1", 0, "cannot tell that from no change"),
        ("fast.json no-steps.json --fail-if-slower 10", 2, "0 steps past its warm-up"),
        ("fast.json missing.json", 2, "No such file or directory: missing.json"),
        ("other.json fast.json", 2, "other.json is not a run"),
        ("fast.json", 2, "expected 2 arguments"),
        ("fast.json slow.json train.py", 2, "takes no script"),
        ("fast.json slow.json --save x.json", 2, "no other option"),
        ("fast.json slow.json --fail-if-slower -3", 2, "not a percentage"),
        ("fast.json slow.json --fail-if-slower nan", 2, "not a percentage"),
    ],
)
def test_the_command_line(files, capsys, line, status, says):
    assert status_of(f"--compare {line}") == status
    printed = capsys.readouterr()
    assert says in (printed.err if status == 2 else printed.out)


def test_a_limit_without_runs_is_bad_input(capsys):
    assert status_of("--fail-if-slower 5 train.py") == 2
    assert "needs --compare" in capsys.readouterr().err


def test_runs_of_the_first_release_compare():
    one, two = SAVED / "script-on-gpu.json", SAVED / "two-ranks"
    assert nbgpudiag.compare(one, one).speedup == 1
    result = nbgpudiag.compare(str(one), two)
    assert result.speedup == pytest.approx(nbgpudiag.load(two).throughput / nbgpudiag.load(one).throughput, 0.01)
    assert result.differences.loc["Ranks"].tolist() == ["1", "2"]


def test_traces_compare(tmp_path):
    trace = runpy.run_path(TESTS / "scale" / "made_up.py")["trace"]
    for name, load_us in ("slow", 60_000), ("fast", 0):
        (tmp_path / name).write_text(json.dumps(trace(load=load_us)))
    result = nbgpudiag.compare(tmp_path / "slow", tmp_path / "fast")
    assert result.verdict == "faster"
    assert result.phases["change_s"].idxmin() == "data"


def test_every_form_escapes_what_the_user_wrote():
    name = "<img src=x>|*\x1b[2J"
    result = nbgpudiag.compare(make_run([0.1] * 30, gpu="A"), make_run([0.05] * 30, gpu=name))
    for page in result.to_html(), result._repr_html_():
        soup = BeautifulSoup(page, "html.parser")
        assert name in soup.text
        assert not soup("img")
        assert len(soup.select(".nbg-side .nbg-bar")) == 2
    assert r"| GPU | A | &lt;img src=x&gt;\|\*" in result.to_markdown()
    assert "\x1b" not in str(result) + result.to_markdown()


def test_a_saved_run_keeps_its_comparison_for_every_form_of_its_report(files):
    run = nbgpudiag.load("fast.json")
    assert run.since_last is None
    run.since_last = nbgpudiag.compare("slow.json", run)
    loaded = nbgpudiag.load(run.save("again.json"))
    assert loaded.since_last.change == run.since_last.change
    status = BeautifulSoup(loaded.to_html(), "html.parser").select_one(".nbg-status").text
    for shown in status, loaded.to_markdown(), text.render(loaded.report):
        assert "2.0× faster than before" in shown
