"""How loading grows with a trace's size, a run's steps and a job's ranks. Makes its own data; takes about a minute.

Each measurement runs in a fresh process, so that its peak memory is its own. Prints Markdown tables.
"""

import gzip
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from array import array
from dataclasses import replace
from pathlib import Path

import numpy as np

import nbgpudiag
from nbgpudiag.present import text
from nbgpudiag.record.model import PHASES, Steps
from tests.scale import made_up

ROUNDS = 3


def _measure(task, results):
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    task()
    results.put((time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024))


def forked(task, rounds=ROUNDS):
    """The median CPU seconds and added peak megabytes of `task`."""
    context, figures = multiprocessing.get_context("fork"), []
    for _ in range(rounds):
        results = context.SimpleQueue()
        child = context.Process(target=_measure, args=(task, results))
        child.start()
        child.join()
        if child.exitcode:
            sys.exit("A measurement failed.")
        figures.append(results.get())
    return np.median(figures, 0)


def row(name, paths, task):
    seconds, megabytes = forked(task)
    size = sum(path.stat().st_size for path in paths) / 2**20
    print(f"| {name} | {size:,.1f} MB | {seconds:.2f} s | {megabytes:,.0f} MB |", flush=True)


def head(first):
    print(f"\n| {first} | On disk | CPU time | Added memory |\n|---|--:|--:|--:|")


def refuse(path):
    try:
        nbgpudiag.load(path)
    except ValueError as error:
        assert "too large" in str(error)
    else:
        raise AssertionError("It was loaded.")


def traces(folder):
    head("Trace")
    path, shapes = folder / "trace.json", {"Input type": ["float"] * 8, "Concrete Inputs": ["[1, 1]"] * 20}
    for steps in (20, 200):

        def write(steps=steps):
            trace = made_up.trace(steps, load=50_000, kernel=50, layers=400, item=True)
            for event in trace["traceEvents"]:
                event["args"] |= shapes  # as bulky as the profiler's own
            path.write_text(json.dumps(trace))

        forked(write, 1)
        row(f"{steps} steps, {steps * 1201:,} kernels", [path], lambda: nbgpudiag.load(path).findings)
    path.write_bytes(gzip.compress(b'{"traceEvents": [') + gzip.compress(b" " * 2**26) * 64)
    row("Unpacks to 4 GB: refused", [path], lambda: refuse(path))


def long_run(folder, count=1_000_000):
    head("A million steps")
    noise, path = np.random.default_rng(0), folder / "run.json"
    timed = array("i", range(0, count, 50))
    seconds, *phases = (array("f", noise.random(n, "f").tobytes()) for n in [count, *[len(timed)] * len(PHASES)])
    steps = Steps(array("b", [1]) * count, array("i", [32]) * count, seconds, timed, dict(zip(PHASES, phases)))
    run = nbgpudiag.Run(replace(made_up.rank_record(0, 1, {"forward": 0.1, "backward": 0.1}, 0.2), steps=steps))
    run.save(path)
    row("Save", [path], lambda: run.save(path))
    row("Load", [path], lambda: nbgpudiag.load(path))


def ranks(folder):
    def show():
        run = nbgpudiag.load(folder)
        assert run.findings[0].id == "straggler" and text.render(run.report) and run.to_html() and len(run.ranks)

    head("Merge, diagnose, draw")
    for count in (32, 256):
        made_up.save_job(folder, count, [17], steps=12_800, spans=128)
        if count == 32:
            show()  # imports
        row(f"{count} ranks", list(folder.iterdir()), show)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        traces(Path(scratch))
        long_run(Path(scratch))
        ranks(Path(scratch, "ranks"))
