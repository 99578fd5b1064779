"""Limits and what-ifs on the command line."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import nbgpudiag
from nbgpudiag.cli.command import main

pytestmark = pytest.mark.slow
ODD_ARGUMENT = "a $HOME {1} *"
SCRIPT = f"""
import os, sys, time
assert sys.argv[1:] == [{ODD_ARGUMENT!r}]
assert "torch" not in sys.modules or os.path.exists("log.txt")
import torch

with open("log.txt", "a") as log:
    log.write("started")
weights = torch.ones(4, requires_grad=True)
for _ in range(10**6):
    weights.sum().backward()
    time.sleep(0.02)
print("the end")
"""


def test_a_script_is_cut_short_and_an_edit_is_measured_without_touching_its_files(tmp_path):
    script = tmp_path / "my project" / "train.py"
    script.parent.mkdir()
    script.write_text(SCRIPT)
    options = ["--steps", "30", "--what-if", "edit={'0.02': '0.002'}", "--save", "run.json"]

    command = [Path(sys.executable).with_name("nbgpudiag"), *options, script, ODD_ARGUMENT]
    job = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)

    assert job.returncode == 0, job.stderr
    assert "Stopped after 30 steps" in job.stdout
    assert "the end" not in job.stdout
    assert "nbgpudiag: Round 1: as it is" in job.stderr
    assert "'0.02' → '0.002':" in job.stdout
    [experiment] = nbgpudiag.load(tmp_path / "run.json").experiments
    assert experiment.speedup > 1, experiment.reason
    assert (tmp_path / "log.txt").read_text() == "started"
    assert script.read_text() == SCRIPT


@pytest.mark.parametrize(
    ("options", "environment", "message"),
    [
        (["--steps", "0"], {}, "'0' is not a whole number above zero"),
        (["--seconds", "soon"], {}, "'soon' is not a number above zero"),
        (["--what-if", "workers=4"], {}, "Unknown change 'workers'"),
        (["--tune"], {"RANK": "0", "WORLD_SIZE": "2"}, "need a single process"),
    ],
)
def test_a_bad_option_is_refused_before_the_script_runs(options, environment, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ | environment)
    script = tmp_path / "train.py"
    script.write_text("raise AssertionError('it ran')")

    with pytest.raises(SystemExit) as ending:
        main([*options, str(script)])

    assert ending.value.code == 2
    assert message in capsys.readouterr().err
