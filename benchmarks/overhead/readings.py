"""What `checks.py` reads inside its kernels."""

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
