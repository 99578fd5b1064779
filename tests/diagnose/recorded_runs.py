"""The recordings that the rules are tested on, and what each one's workload expects."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import nbgpudiag

RECORDINGS = Path(__file__).parent / "recordings"
WORKLOADS = Path(__file__).parents[1] / "workloads"
NAMES = sorted(path.stem for path in RECORDINGS.glob("*.json"))
JOBS = sorted(path.name for path in (RECORDINGS / "jobs").iterdir())


@cache
def _load(path):
    return nbgpudiag.load(path).record


def recorded(name, **machine):
    """Return a workload's record, with these fields of its `Machine` changed."""
    record = _load(RECORDINGS / f"{name}.json")
    return replace(record, machine=replace(record.machine, **machine))


def recorded_job(name):
    """Return the merged record of one of the jobs in `two_ranks.py`."""
    return _load(RECORDINGS / "jobs" / name)


def expected(name):
    """Return the dict in a workload's first cell, which gives its `finding` and perhaps its `line`."""
    source = (WORKLOADS / f"{name}.py").read_text()
    _, first_cell, *_ = re.split(r"^# %% \w+\n", source, flags=re.M)
    return eval(first_cell)
