"""The short form of `make overhead`."""

import subprocess
import sys

from benchmarks.gpu_check.results import ROOT
from benchmarks.gpu_check.steps import Step

NAME = "Overhead is within its targets"
COMMAND = (sys.executable, "-m", "benchmarks.overhead", "--quick")


def measure_overhead(results):
    with results.tables.open("w") as tables:
        done = subprocess.run(COMMAND, cwd=ROOT, stdout=tables, stderr=subprocess.PIPE, text=True)
    print(done.stderr)
    if done.returncode == 0:
        results.check(NAME, True, "see below")
    elif done.returncode == 1 and "Traceback" not in done.stderr:
        results.fail(NAME, "a target is missed; see below")
    else:
        results.error(NAME, f"{done.stderr}\nStatus {done.returncode}.")


def steps():
    return [Step(NAME, measure_overhead, limit_s=float("inf"))]
