"""A script under `%run` is as good as a cell: its errors are reported, and its variables can be overridden."""

import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("quick")

TRAINING = """
import sys, torch
def train(rows):
    net = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(20):
        net(torch.randn(rows, 4)).mean().backward()
        optimizer.step()
"""
PARSING = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=4)
"""


def write_script(body):
    Path("script.py").write_text(TRAINING + textwrap.dedent(body))


@pytest.mark.parametrize("magic", ["%run script.py", "%run -i script.py", "%run -m script"])
def test_a_script_that_crashes_has_failed(notebook, capsys, magic):
    write_script("train(4)\nraise RuntimeError('boom')")
    run = notebook.profile(f"{magic}\nwent_on = True")
    assert (run.record.outcome, run.record.error) == ("failed", "RuntimeError: boom")
    assert run.record.failure.location.source == "raise RuntimeError('boom')"
    assert len(run.steps) == 20
    assert "Finished" not in "".join(capsys.readouterr())
    assert notebook["went_on"]  # as without the magic


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [("sys.exit()", "finished"), ("sys.exit(3)", "failed"), ("raise KeyboardInterrupt", "interrupted")],
)
def test_the_outcome_follows_how_the_script_ends(notebook, ending, outcome):
    write_script(f"train(4)\n{ending}")
    assert notebook.profile("%run script.py").record.outcome == outcome


def test_an_error_that_the_cell_catches_and_shows_is_no_failure(notebook):
    run = notebook.loop(after="try: 1 / 0\nexcept ZeroDivisionError: get_ipython().showtraceback()")
    assert run.record.outcome == "finished"


def test_steps_end_a_script_without_a_traceback(notebook, capsys):
    write_script("train(4)")
    assert notebook.profile("%run script.py", "--steps 5").record.outcome == "stopped"
    assert "Halt" not in "".join(capsys.readouterr())


@pytest.mark.gpu
def test_a_rerun_that_fails_in_a_script_keeps_its_error(notebook):
    write_script("""
        net = torch.nn.Linear(4, 1).cuda()
        for _ in range(20):
            p = net(torch.randn(8, 4, device="cuda")).sigmoid()
            torch.nn.functional.binary_cross_entropy(p, torch.ones_like(p)).backward()
    """)
    result = notebook.profile("%run script.py").what_if(amp=True)
    assert result.verdict == "failed"
    assert "unsafe to autocast" in result.reason


SCRIPTS = {
    "main block": ("rows", "if __name__ == '__main__':\n    rows, epochs = 4, 1\n    check(rows)"),
    "one function": ("rows", "def main():\n    rows = 4\n    check(rows)\nmain()"),
    "arguments in a function": (
        "args.batch_size",
        PARSING + "def main():\n    args = parser.parse_args()\n    check(args.batch_size)\nmain()",
    ),
    "class": ("Config.rows", "class Config:\n    rows = 4\ncheck(Config.rows)"),
}
CHECK = "def check(rows):\n    assert rows == 4, f'trained on {rows} rows'\n    train(rows)\n"


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_scripts_variable_reaches_its_loop(notebook, script):
    name, body = SCRIPTS[script]
    write_script(CHECK + body)
    result = notebook.profile("%run script.py").what_if(variables={name: 16})
    assert "The rerun with the change" in result.reason
    assert "line 10, raised AssertionError: trained on 16 rows" in result.reason


@pytest.mark.places("process")
def test_a_scripts_variable_is_measured_and_its_file_stays_as_it_is(notebook, place):
    write_script("batch_size = 4\ntrain(batch_size)")
    before = Path("script.py").read_text()
    result = notebook.profile("%run script.py").what_if(variables={"batch_size": 64})
    assert result.speedup, result.reason
    assert (notebook["batch_size"], Path("script.py").read_text()) == (4, before)


@pytest.mark.parametrize(
    ("name", "body", "words"),
    [
        ("size", "rows = 4\ntrain(rows)", "never reads `size`"),
        ("args.size", PARSING + "args = parser.parse_args()\ntrain(4)", "There is no `args.size`"),
        ("rows", "rows = 2\nfor _ in range(1):\n    rows = 4\ntrain(rows)", "inside a loop"),
        ("rows", "def one():\n    rows = 4\ndef two():\n    rows = 2\ntrain(4)", "never reads `rows`"),
        ("torch.backends.cudnn.benchmark", "train(4)", "belongs to a library"),
    ],
    ids=["missing", "misspelt", "reassigned", "ambiguous", "library"],
)
def test_a_name_that_cannot_be_overridden_is_refused(notebook, name, body, words):
    write_script(body)
    result = notebook.profile("%run script.py").what_if(variables={name: 16})
    assert result.verdict == "refused"
    assert words in result.reason


HOLDERS = {
    "namespace": ("import argparse\nargs = argparse.Namespace(rows=4)", "args.rows"),
    "dict": ("args = {'rows': 4}", "args['rows']"),
    "frozen": ("import dataclasses\nargs = dataclasses.make_dataclass('A', ['rows'], frozen=True)(4)", "args.rows"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("holder", "where"), [("namespace", "cell"), ("dict", "setup"), ("frozen", "setup")])
def test_a_dotted_name_in_a_cell(notebook, holder, where):
    making, reading = HOLDERS[holder]
    run = notebook.loop(
        setup=making if where == "setup" else "",
        before=making if where == "cell" else "",
        each=f"rows = {reading}\nassert rows == 4, str(rows) + ' rows'",
    )
    assert "AssertionError: 16 rows" in run.what_if(variables={"args.rows": 16}).reason
    assert eval(reading, notebook.variables) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "body", "code"),
    [
        ("rows", "rows = 4\ntrain(rows)", "rows = 16"),
        (
            "args.batch_size",
            PARSING + "args = parser.parse_args()\ntrain(args.batch_size)",
            "args = parser.parse_args()\nargs.batch_size = 16",
        ),
    ],
    ids=["plain", "dotted"],
)
def test_the_code_to_keep_edits_the_script(notebook, decisive, name, body, code):
    write_script(body)
    result = notebook.profile("%run script.py").what_if(variables={name: 16})
    assert result.code.endswith(code)
    assert result.code_at.file == str(Path("script.py").resolve())
