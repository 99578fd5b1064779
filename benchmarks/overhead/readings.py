"""What `checks.py` and `profile.py` read inside their kernels."""

import gc
import itertools
import statistics
import sys
import threading
import time
from pathlib import Path

import psutil
import torch
from torch import nn

from benchmarks.overhead.loops import run_steps, wait_for_gpu
from tests import simulator


def count_syncs(loop, steps):
    wait_for_gpu()
    before = simulator.total("syncs")
    run_steps(loop.steps(), steps)
    return simulator.total("syncs") - before


def traces(loop):
    """What runs beside plain training: function calls in 50 steps, threads, and timers."""
    calls = itertools.count()
    gc.collect()
    gc.disable()
    sys.setprofile(lambda _, event, __: event.endswith("call") and next(calls))
    run_steps(loop.steps(), 50)
    sys.setprofile(None)
    gc.enable()
    # pyzmq starts an idle thread of its own at the first large message, whoever sends it.
    threads = [thread for thread in threading.enumerate() if not type(thread).__module__.startswith("zmq")]
    return next(calls), len(threads), Path("/proc/self/timers").read_text().count("ID:")


def resident_mb():
    return psutil.Process().memory_info().rss / 2**20


def many_steps(count):
    """The shortest possible steps. Returns the memory in use at their end, and the CPU time of one panel update."""
    from nbgpudiag.diagnose.engine import diagnose
    from nbgpudiag.measure.recorder import Recorder
    from nbgpudiag.present import html
    from nbgpudiag.record.results import Report

    model, x = nn.PReLU(), torch.ones(1)
    for _ in range(count):
        model(x).backward()
    costs = []
    for _ in range(9):
        began = time.thread_time()
        record = Recorder.active().snapshot()
        html.bundle(Report(record, tuple(diagnose(record))), [], "")
        costs.append(time.thread_time() - began)
    return resident_mb(), statistics.median(costs)


def gpu_bytes():
    gc.collect()
    return torch.cuda.memory_allocated()


SOURCES = {
    "LoopCollector": "Steps and phases",
    "StackCollector": "Stack samples",
    "PythonLoopCollector": "Counting operations",
    "GpuCollector": "NVML",
    "HostMemoryCollector": "Host memory",
}


def read_costs():
    """The seconds that each part of nbgpudiag has charged itself with so far, and the run's own as "wall"."""
    from nbgpudiag.measure.recorder import Recorder
    from nbgpudiag.record.model import Record

    recorder = Recorder.active()
    costs = dict.fromkeys([*SOURCES.values(), "Other checks"], 0.0)
    for collector in recorder._collectors:
        record = collector.contribute(Record(recorder.measurement.wall_s, "running"))
        costs[SOURCES.get(type(collector).__name__, "Other checks")] += record.overhead_s or 0.0
    costs["Panel"] = sum(getattr(thread, "cost_s", 0.0) for thread in threading.enumerate())
    return costs | {"wall": recorder.measurement.wall_s}
