"""The suite itself stays sound. Judging the product on it takes a quiet machine: `make workloads`."""

import ast
import subprocess
import sys

import pytest

from tests.workloads.check import HEALTHY, HERE, accepted, all_workloads, changed_by_hand, faults, read_cells

KEYS = {"finding", "line", "phase", "steps", "samples", "by_hand", "no_gain", "what_if", "faster"}
KEYS |= {"never", "env", "slow_ms", "read_ms"}
KEYS |= {"raises", "cause", "says"}


@pytest.mark.parametrize("path", all_workloads(), ids=lambda path: path.stem)
def test_a_workload_is_well_formed(path):
    text = path.read_text()
    expect, setup, train = read_cells(text)
    assert "finding" in expect and set(expect) <= KEYS
    assert all(part in setup + train for part in accepted(expect.get("line", "")))
    if "by_hand" in expect:
        changed, *cells = read_cells(changed_by_hand(text))
        assert (changed.get("env"), *cells) != (expect.get("env"), setup, train)
        ast.parse("".join(cells))


def test_at_least_five_workloads_are_healthy():
    causes = [accepted(read_cells(path.read_text())[0]["finding"])[0] for path in all_workloads()]
    assert sum(cause in HEALTHY for cause in causes) >= 5


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        ({"finding": "slow-loading"}, "finding is"),
        ({"findings": ["host-code", "evaluation"]}, "reports"),
        ({"steps": 79}, "steps is"),
        ({"line": "loss.backward()"}, "points at"),
        ({"utilization": 0.7}, "utilization is"),
        ({"utilization": None}, "utilization is"),
    ],
)
def test_the_judge_notices(wrong, complaint):
    expect = dict(finding="host-code", never="evaluation", steps=80, line=("dump", "save"))
    text = f"# %% expect\n{expect}\n# %% setup\n# %% train\n"
    right = dict(finding="host-code", steps=80, line="torch.save(x)", busy_seconds=1, wall_s=2, utilization=0.52)
    right["findings"] = ["host-code"]
    assert not list(faults(text, right))
    (fault,) = faults(text, right | wrong)
    assert fault.startswith(complaint)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_command_runs_a_workload_and_saves_its_run(tmp_path):
    command = [sys.executable, "-m", "tests.workloads.check", "two_steps", "--save", tmp_path]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    assert "| `two_steps` | `too-short` |" in done.stdout, done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["two_steps.json"]
