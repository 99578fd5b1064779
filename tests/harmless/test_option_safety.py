"""Options are split as they were meant, and replace neither a variable in use nor somebody else's file."""

import gzip
import subprocess
import sys
from pathlib import Path

import pytest
from IPython.core.error import UsageError

import nbgpudiag
from nbgpudiag.notebook import options
from nbgpudiag.notebook.magic_line import split

LOOP = "for x in loader: step(x)"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('--save "run #1.json"  # it\'s kept', ["--save", "run #1.json"]),
        ("--save run#1.json #", ["--save", "run#1.json"]),
        (r"--save C:\runs\a(1.json --tune", ["--save", r"C:\runs\a(1.json", "--tune"]),
        ("--save='a b' -o run", ["--save=a b", "-o", "run"]),
        ("--save a, --tune", ["--save", "a,", "--tune"]),
        ("--what-if a=1, --tune", ["--what-if", "a=1,", "--tune"]),
        ("""--what-if "variables={'A': 1}" -o run""", ["--what-if", "variables={'A': 1}", "-o", "run"]),
    ],
)
def test_splitting(line, words):
    assert split(line) == words


@pytest.mark.parametrize(
    ("written", "changes"),
    [
        (" num_workers=1, batch_size=8", {"num_workers": 1, "batch_size": 8}),
        ("=num_workers = 1 , batch_size=8", {"num_workers": 1, "batch_size": 8}),
        (" variables={'BATCH': 256, \"NAME\": 'a #b'}", {"variables": {"BATCH": 256, "NAME": "a #b"}}),
        (" variables.SIZE=(32, 32), num_workers=1", {"variables": {"SIZE": (32, 32)}, "num_workers": 1}),
        (" variables.FOLDER='/my data'", {"variables": {"FOLDER": "/my data"}}),
    ],
)
def test_a_what_if_is_read_as_python(written, changes):
    chosen = options.parse(f"--what-if{written} --steps 3  # a comment")
    assert chosen.what_ifs == [changes]
    assert chosen.steps == 3


@pytest.mark.parametrize(
    ("setup", "body"),
    [
        ("", "model.train()"),
        ("", LOOP),
        ("", "%time step(torch.ones(4))"),
        ("del model", "model = torch.nn.Linear(4, 1)"),
        ("class Trainer:\n def fit(self): step(torch.ones(4))\ntrainer = Trainer()", "trainer.fit()"),
        ("@torch.no_grad()\ndef evaluate(): model(torch.ones(4))", "evaluate()"),
        ("import functools\nhooks = [functools.partial(step, torch.ones(4))]", "hooks[0]()"),
    ],
)
def test_o_refuses_a_variable_that_the_cell_uses(shell, setup, body):
    shell.run_cell(setup).raise_error()
    model = shell.user_ns.get("model")
    error = shell.run_cell(f"%%gpudiag -o model\nran = True\n{body}").error_in_exec
    assert isinstance(error, UsageError)
    assert "which this cell uses" in str(error)
    assert shell.user_ns.get("model") is model
    assert "ran" not in shell.user_ns


@pytest.mark.parametrize(
    ("setup", "body"),
    [
        ("loss = 1", LOOP),  # the name of a local variable in `step`
        ("loss = 1", "model.loss = 2"),
        ("%%gpudiag -o loss\npass", "print(loss.record.outcome)"),
    ],
)
def test_o_replaces_a_run_or_a_variable_that_the_cell_does_not_use(shell, setup, body):
    shell.run_cell(setup).raise_error()
    shell.run_cell(f"%%gpudiag -o loss\n{body}").raise_error()
    assert shell.user_ns["loss"] is nbgpudiag.last_run()


def test_o_leaves_what_a_script_assigned(shell, capsys):
    Path("train.py").write_text("result = 'trained'")
    shell.run_cell("%%gpudiag -o result\n%run train.py").raise_error()
    assert shell.user_ns["result"] == "trained"
    assert "-o left it alone" in " ".join(capsys.readouterr().out.split())


FOREIGN = {
    "model.bin": b"\x80\x02weights",
    "config.json": b'{"format": "other"}',
    "summary.json": b'{"baseline": {"format": "nbgpudiag", "version": 1}}',
    "runs.jsonl": b'{"format":"nbgpudiag"}\n{"format":"nbgpudiag"}\n',
    "data.gz": gzip.compress(b"rows", mtime=0),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_save_refuses_another_file(shell, name):
    Path(name).write_bytes(FOREIGN[name])
    error = shell.run_cell(f"%%gpudiag --save {name}\nran = True").error_in_exec
    assert isinstance(error, UsageError)
    assert "not a saved run" in str(error)
    assert Path(name).read_bytes() == FOREIGN[name]
    assert "ran" not in shell.user_ns


@pytest.mark.parametrize("name", ["run.json", "run.json.gz"])
def test_save_replaces_an_empty_file_and_a_saved_run(shell, name):
    Path(name).touch()
    shell.run_cell(f"%%gpudiag --save {name}\n{LOOP}").raise_error()
    shell.run_cell(f"%%gpudiag --save {name} --steps 3\n{LOOP}").raise_error()
    assert nbgpudiag.load(name).record.outcome == "stopped"


def test_save_leaves_what_the_cell_wrote(shell):
    shell.run_cell("%%gpudiag -o run --save out.json\nwith open('out.json', 'w') as file: file.write('[1]')")
    assert Path("out.json").read_text() == "[1]"
    assert "not saved" in " ".join(shell.user_ns["run"].record.notes)


@pytest.mark.slow
def test_the_command_line_refuses_another_file(tmp_path):
    (tmp_path / "train.py").write_text("print('ran')")
    (tmp_path / "labels.csv").write_text("a,b")
    command = [sys.executable, "-m", "nbgpudiag", "--save", "labels.csv", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "not a saved run" in done.stderr
    assert (tmp_path / "labels.csv").read_text() == "a,b"
