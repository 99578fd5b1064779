"""The overhead on the project's workloads, from the cell's first statement until the GPU has finished its last."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from benchmarks.overhead.pair import started_pair
from benchmarks.overhead.steady import MAGIC, load_extension, read_estimate
from tests.workloads import check

_SET_UP = """
import os, pathlib, time, torch
DEVICE, LOCAL, SLOW = "cuda", pathlib.Path({local!r}), {slow!r} and pathlib.Path({slow!r})
os.chdir(LOCAL)
torch.set_num_threads(1)
"""
_BEGIN = "begin_together(); began_at_ = time.perf_counter()\n"
_END = "\ntorch.cuda.is_initialized() and torch.cuda.synchronize(); ended_at_ = time.perf_counter()"


class WholeRun(NamedTuple):
    plain_s: float
    overhead: float  # the share that is added to that
    estimate: float  # of it, in the report


def runs_to_its_end(path):
    """The workloads that run out of memory do so within a few steps, which leaves nothing to time."""
    return "raises" not in check.read_cells(path.read_text())[0]


@contextmanager
def pair_for(path):
    """Gives a pair that has run a workload's set-up, and the workload's cell."""
    expect, setup, train = check.read_cells(path.read_text())
    with ExitStack() as stack:
        places = [stack.enter_context(check.folders(expect.get("slow_ms"), expect.get("read_ms", 0))) for _ in range(2)]
        pair = stack.enter_context(started_pair(**expect.get("env", {})))
        for kernel, (local, slow) in zip((pair.plain, pair.measured), places):
            kernel.check(_SET_UP.format(local=str(local), slow=slow and str(slow)))
        load_extension(pair)
        pair.run_in_both(setup)
        yield pair, train


def time_workload(path):
    """One run in each kernel of a new pair."""
    with pair_for(path) as (pair, train):
        cell = _BEGIN + train + _END
        pair.side_by_side(cell, MAGIC + cell)
        plain_s, measured_s = (kernel.value("ended_at_ - began_at_") for kernel in (pair.plain, pair.measured))
        return WholeRun(plain_s, measured_s / plain_s - 1, read_estimate(pair.measured))
