"""The overhead on the loops of `loops.py`: over a run's first seconds, and afterwards."""

import json
from typing import NamedTuple

import numpy as np

from benchmarks.overhead.pair import SWAP_S, started_pair

FIRST_S = 5.0  # in which nbgpudiag looks closely, for a quick verdict
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "SIMGPU_COUNT": "0"}
MAGIC = "%%gpudiag -o run\n"


class Round(NamedTuple):
    """One run of a loop. Each overhead is the share that is added to the plain time."""

    step_s: float
    first_second: float
    first_seconds: float
    afterwards: float
    whole: float
    estimate: float | None  # of `whole`, in the report


def set_up(pair, name):
    load_extension(pair)
    pair.run_in_both(f"from benchmarks.overhead.loops import *\nloop = make_loop({name!r})")


def load_extension(pair):
    """In both kernels, with all that a first panel imports. A heap with another history is a point or two slower."""
    pair.run_in_both("%load_ext nbgpudiag")
    pair.run_in_both("%%gpudiag\npass")
    assert pair.measured.shown, "the live panel did not appear"


def describe_device(device):
    """Asked in a fork, since this process must not set CUDA up."""
    with started_pair(**variables_for(device)) as pair:
        return pair.plain.value("from benchmarks.overhead.loops import describe_device; describe_device()")


def variables_for(device):
    return NO_GPU if device == "cpu" else {}


def side_by_side(name, device, seconds, magic=MAGIC):
    """One round of `FIRST_S` and then `seconds`. With no `magic`, both kernels run the plain loop."""
    whole_s = FIRST_S + seconds
    cell = f"ends = run_for(loop, {whole_s})"
    with started_pair(**variables_for(device)) as pair:
        set_up(pair, name)
        pair.side_by_side(cell, magic + cell)
        ends = read_ends(pair)
        return Round(
            step_s=whole_s / _steps_between(ends[0], 0, whole_s),
            first_second=overhead_between(*ends, 0, 1),
            first_seconds=overhead_between(*ends, 0, FIRST_S),
            afterwards=overhead_between(*ends, FIRST_S, whole_s),
            whole=overhead_between(*ends, 0, whole_s),
            estimate=read_estimate(pair.measured) if magic else None,
        )


def read_ends(pair):
    """When each step ended, in the plain and in the measured kernel. IPython would cut a long list short."""
    return [json.loads(kernel.value("str(ends)")) for kernel in (pair.plain, pair.measured)]


def overhead_between(plain_ends, measured_ends, start_s, end_s):
    return _steps_between(plain_ends, start_s, end_s) / _steps_between(measured_ends, start_s, end_s) - 1


def read_estimate(kernel):
    kernel.check("from nbgpudiag.record.overhead import estimate_delay_s")
    delay_s, wall_s = kernel.value("estimate_delay_s(run.record), run.record.wall_s")
    return delay_s / (wall_s - delay_s)


def in_turns(name, device, seconds, magic=MAGIC):
    """The overhead after `FIRST_S`. Each kernel has both cores, or a real GPU, for turns of some milliseconds."""
    with started_pair(**variables_for(device)) as pair:
        pair.run_in_both("from benchmarks.overhead.loops import TurnClock\nclock = TurnClock(); clock.install()")
        set_up(pair, name)
        step_s = pair.plain.value("time_step(loop)")
        steps_a_turn = max(1, round(SWAP_S / step_s))
        turns = round(seconds / (steps_a_turn * step_s))
        cell = f"seconds = run_in_turns(loop, clock, {FIRST_S if magic else 0}, {turns}, {steps_a_turn})"
        pair.in_turns(cell, magic + cell)
        return pair.measured.value("seconds") / pair.plain.value("seconds") - 1


def _steps_between(ends, start_s, end_s):
    before, until = np.interp([start_s, end_s], ends, np.arange(len(ends)))
    return float(until - before)
