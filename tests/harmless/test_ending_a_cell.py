"""A cell that is ended early really ends, and a cell's own error arrives as it was raised."""

from pathlib import Path

import pytest

import nbgpudiag

SWALLOWING_LOOP = """
trained = 0
for x in {batches}:
    try:
        step(x)
        trained += 1
    except:
        continue
"""


@pytest.mark.parametrize("batches", ["loader", "torch.randn(400, 4).split(4)"])
def test_a_bare_except_does_not_defeat_steps(shell, batches):
    loop = SWALLOWING_LOOP.format(batches=batches)
    shell.run_cell(f"%%gpudiag -o run --steps 5{loop}went_on = True").raise_error()
    assert shell.user_ns["trained"] == 5
    assert "went_on" not in shell.user_ns
    assert shell.user_ns["run"].record.outcome == "stopped"


def test_a_script_under_run_ends_the_cell_quietly(shell, capsys):
    Path("train.py").write_text(SWALLOWING_LOOP.format(batches="loader") + "script_went_on = True")
    shell.run_cell("%%gpudiag -o run --steps 5\n%run -i train.py\ncell_went_on = True").raise_error()
    assert shell.user_ns["trained"] == 5
    assert not {"script_went_on", "cell_went_on"} & shell.user_ns.keys()
    assert shell.user_ns["run"].record.outcome == "stopped"
    assert "Halt" not in "".join(capsys.readouterr())


def test_a_block_whose_last_statement_swallows_the_halt_was_stopped(shell):
    step, loader = shell.user_ns["step"], shell.user_ns["loader"]
    with nbgpudiag.profile(steps=3) as session:
        try:
            for x in loader:
                step(x)
        except BaseException:
            pass
    assert session.run.record.outcome == "stopped"


ODD_ERRORS = {
    "frozen": "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass Odd(Exception):\n step: int = 5",
    "slots": "class Odd(Exception):\n __slots__ = ()",
    "no assignment": "class Odd(Exception):\n def __setattr__(self, name, value): raise TypeError(name)",
    "broken str": "class Odd(Exception):\n def __str__(self): raise ValueError",
    "false": "class Odd(Exception):\n def __len__(self): return 0",
    "StopIteration": "class Odd(StopIteration): pass",
}


@pytest.mark.parametrize("kind", ODD_ERRORS)
def test_any_error_arrives_unchanged(shell, kind):
    shell.run_cell(f"{ODD_ERRORS[kind]}\nerror = Odd()").raise_error()
    result = shell.run_cell("%%gpudiag -o run\nfor x in loader: step(x)\nraise error")
    assert result.error_in_exec is shell.user_ns["error"]
    assert result.error_in_exec.__context__ is None
    assert shell.user_ns["run"].record.outcome == "failed"
    assert shell.user_ns["run"].record.error.startswith("Odd")
