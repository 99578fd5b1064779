"""What benchmarks/overhead.py runs inside its kernels: the loops, and the other profilers."""

import gc
import itertools
import os
import statistics
import sys
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests import simulator

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On one core every thread's work counts, and the time to wake another core, which varies threefold, does not.
torch.set_num_threads(1)
for thread in psutil.Process().threads():
    os.sched_setaffinity(thread.id, {max(os.sched_getaffinity(0))})


class Augmented(Dataset):
    def __len__(self):
        return 1 << 20

    def __getitem__(self, index):
        return torch.rand(32, 64).sort().values[16]


def mlp(width, depth):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(64, width), *layers, nn.Linear(width, 1))


def in_memory(batch_size):
    return DataLoader([torch.randn(batch_size, 64)] * 100_000, batch_size=None)


LOOPS = {
    "tiny": lambda: (mlp(64, 1), in_memory(32)),
    "long": lambda: (mlp(2048, 2), in_memory(2048)) if DEVICE == "cuda" else (mlp(512, 2), in_memory(256)),
    "modules": lambda: (mlp(16, 499), in_memory(8)),
    "workers": lambda: (mlp(64, 1), DataLoader(Augmented(), batch_size=16, num_workers=1)),
}


SMALL, SQUARE = torch.randn(32, 64), torch.randn(128, 128)
# Fixed work of the kind that limits each loop, in which no probe fires. A loop that waits for others has none.
YARDSTICKS = dict.fromkeys(["tiny", "modules"], lambda: (SMALL @ SMALL.T).relu().mul_(0.5).add(1).mean())
YARDSTICKS |= {"long": lambda: SQUARE @ SQUARE} if DEVICE == "cpu" else {}
YARDSTICK_EVERY_S = 0.008


class Loop:
    """`train(seconds)` leaves its figures in `step_s`, `step_yards`, `syncs` and `ended_at`.

    A shared host's speed drifts by far more than is to be measured. So the loop pauses every few milliseconds to time
    a yardstick, and `step_yards` is the step's length in those. A median of five leaves out our own interruptions.
    """

    def __init__(self, name):
        model, self.loader = LOOPS[name]()
        self.model, self.yardstick = model.to(DEVICE), YARDSTICKS.get(name)
        self.optimizer = torch.optim.Adam(model.parameters(), lr=0.0)  # learning would change the arithmetic's speed

    def train(self, seconds, around_step=nullcontext, steps=None, paced=False):
        batches = iter(self.loader)
        next(batches)  # the time to fork a worker varies too much
        syncs, count, total_s, yards, began = sync_count(), 0, 0.0, 0.0, time.perf_counter()
        for x in itertools.islice(batches, steps):
            with around_step(self.model):
                self.optimizer.zero_grad()
                self.model(x.to(DEVICE, non_blocking=DEVICE == "cuda")).mean().backward()
                self.optimizer.step()
            count += 1
            stretch_s = time.perf_counter() - began
            if paced and self.yardstick and stretch_s > YARDSTICK_EVERY_S:
                yards += stretch_s / statistics.median(seconds_of(self.yardstick) for _ in range(5))
                total_s, stretch_s, began = total_s + stretch_s, 0.0, time.perf_counter()
            if total_s + stretch_s > seconds and not (yards and stretch_s):
                break
        self.syncs = sync_count() - syncs
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        self.ended_at = time.perf_counter()
        self.step_s = (total_s + self.ended_at - began) / count
        self.step_yards = yards / count or self.step_s


def seconds_of(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def sync_count():
    return simulator.total("syncs") if simulator.present() else 0


@contextmanager
def peer(name):
    """Another profiler, with its defaults. Gives what it wants around each step."""
    if name == "pyinstrument":
        from pyinstrument import Profiler as profiler
    elif name == "gpuprof":
        from gpuprof import profile as profiler
    elif name == "torch.profiler":
        from torch.profiler import profile as profiler
    else:
        from traceml_ai import trace_step

        yield trace_step
        return
    with profiler():
        yield nullcontext


def traces(loop):
    """What runs beside plain training: function calls in 50 steps, threads, and timers."""
    calls = itertools.count()
    gc.collect()
    gc.disable()
    sys.setprofile(lambda _, event, __: event.endswith("call") and next(calls))
    loop.train(60, steps=50)
    sys.setprofile(None)
    gc.enable()
    # pyzmq starts an idle thread of its own at the first large message, whoever sends it.
    threads = [thread for thread in threading.enumerate() if not type(thread).__module__.startswith("zmq")]
    return next(calls), len(threads), Path("/proc/self/timers").read_text().count("ID:")


def own_cost():
    """The seconds that nbgpudiag charges itself with so far, and the seconds that the run has lasted."""
    from nbgpudiag.measure.recorder import Recorder

    record = Recorder.active().snapshot()
    panel_s = sum(getattr(thread, "cost_s", 0) for thread in threading.enumerate())
    return record.overhead_s + panel_s, record.wall_s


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
