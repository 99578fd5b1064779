"""Records of loops whose every step's time is given."""

from array import array
from dataclasses import replace

import numpy as np

from nbgpudiag.record.model import CellIdentity, Gpu, Machine, Model, Reading, Record, Span, Steps
from nbgpudiag.run import Run

WARM_UP_STEPS = 2


def noisy(seed, count=300, step_s=0.01, drift=0.02):
    """Steps' times with slow waves, which make neighbours alike, and a level that differs from run to run."""
    random = np.random.default_rng(seed)
    waves = np.convolve(random.normal(0, 0.15, count + 19), np.ones(20) / 20, "valid")
    return list(step_s * np.exp(random.normal(0, drift) + waves + random.normal(0, 0.05, count)))


def make_run(times, *, batch=32, data=0.0, evaluate=None, after_s=0.0, set_up_s=0.0, queued=0.0, gpu=None, **fields):
    """`data` is loading's share of a step. `evaluate` is (every so many steps, for so many steps of 10 ms)."""
    rows = []
    for index, seconds in enumerate(times):
        rows.append(("warm-up" if index < WARM_UP_STEPS else "training", seconds))
        if evaluate and (index + 1) % evaluate[0] == 0:
            rows += [("evaluation", 0.01)] * evaluate[1]
    spans = [Span("outside", 0.0, set_up_s)]
    now = set_up_s
    for stage, seconds in rows:
        sampled = {"data": data * seconds, "forward": (1 - data) * seconds}
        busy = {"forward": sampled["forward"]} if gpu else {}
        spans.append(Span(stage, now, seconds, 1, batch or 0, sampled, busy=busy, queued_s=queued * seconds))
        now += seconds
    spans.append(Span("outside", now, after_s))
    wall_s = now + after_s
    steps = Steps(
        training=array("b", [stage != "evaluation" for stage, _ in rows]),
        samples=array("i", [batch or -1] * len(rows)),
        seconds=array("f", [seconds for _, seconds in rows]),
    )
    record = Record(
        wall_s,
        steps=steps,
        spans=tuple(spans),
        cards=(Gpu(0, gpu, in_use=True),) if gpu else (),
        readings=(Reading(wall_s, wall_s, cpu_cores=1 - queued),),
        machine=Machine(cores=1, torch_threads=1, queued_s=queued * wall_s),
        model=Model("cuda:0" if gpu else "cpu", 1000),
    )
    return Run(replace(record, **fields))


def cell(text, cell_id=None):
    """A cell with a line for each letter."""
    return CellIdentity(cell_id, tuple(text))
