"""A part's process: `python -m benchmarks.gpu_check.steps PART FOLDER DEADLINE`.

Each step runs in a fork, so that a crash, a hang or a CUDA error costs only that step.
"""

import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.gpu_check.parts import steps_of
from benchmarks.gpu_check.processes import wait_or_kill
from benchmarks.gpu_check.results import Results


class Step(NamedTuple):
    name: str
    run: Callable[[Results], None]  # called in an empty working folder; adds one result or more
    limit_s: float = 200  # only a hang takes this long


def run_steps(steps, results, deadline):
    """Run each step, until `time.time()` reaches the deadline."""
    for step in steps:
        left_s = deadline - time.time()
        if left_s <= 0:
            results.skip(step.name, "the part's time was used up")
            continue
        limit_s = min(step.limit_s, left_s)
        print(f"\n=== {step.name}", flush=True)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            status = wait_or_kill(_fork(step, results, folder), limit_s)
        if status is None:
            results.fail(step.name, f"was ended after {limit_s:.0f} s")
        elif status:
            results.fail(step.name, f"its process ended with status {status}")


def _fork(step, results, folder):
    if pid := os.fork():
        return pid
    try:
        os.setpgid(0, 0)
        os.chdir(folder)
        step.run(results)
    except BaseException as error:
        traceback.print_exc()
        results.error(step.name, traceback.format_exc(), summary=f"{type(error).__name__}: {error}")
    finally:
        os._exit(0)  # the rest of this program is the parent's


if __name__ == "__main__":
    part, folder, deadline = sys.argv[1:]
    run_steps(steps_of(part), Results(folder), float(deadline))
