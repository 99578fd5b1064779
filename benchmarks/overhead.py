"""What nbgpudiag costs, with the live panel on in a real kernel, beside four other profilers. Prints Markdown.

Measured and plain runs of a loop take turns in one kernel, and each measured run is held against the plain ones on
either side of it. Use an idle Linux machine. Where there is no GPU, the GPU's rows run on the simulated one.
"""

import argparse
import os
import platform
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.tables import met, print_table
from nbgpudiag.notebook.updates import EAGER_S
from tests import simulator
from tests.notebook import front_end

ROOT = Path(__file__).resolve().parents[1]
PEER_FOLDER = ROOT / ".venv-peers"
PEER_PACKAGES = ("pyinstrument==5.1.4", "gpuprof==0.7.1", "traceml-ai==0.5.0", "msgspec", "rich", "pyyaml")
PEERS = ("pyinstrument", "gpuprof", "torch.profiler", "TraceML")  # the last two cannot be wholly turned off again
PEER_ROUNDS, PEER_SECONDS = 3, 0.4  # their cost is large enough to show in short runs
LOOPS = {
    "tiny": ("Steps under 1 ms", 0.03),
    "long": ("Steps of 10 ms or more", 0.01),
    "modules": ("1,000 modules", 0.01),
    "workers": ("Loading with a worker", 0.01),
}
ROWS = (*LOOPS, "syncs", "after", "report", "load", "memory", "gpu-memory")


@contextmanager
def kernel_on(device, *folders):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "SIMGPU_COUNT": "0"} if device == "cpu" else {}
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, hidden):
        os.environ.pop("GPUPROF_SERVER", None)
        with front_end.started(Path(folder), ROOT, *folders) as kernel:
            kernel.check("import time, torch")
            kernel.check("began = time.perf_counter()\n%load_ext nbgpudiag\nload_s = time.perf_counter() - began")
            kernel.check("woke_cuda = torch.cuda.is_initialized()\nfrom benchmarks.overhead_loops import *")
            yield kernel


def place(kernel):
    return kernel.value("torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'")


def step_time(kernel, cell):
    """In yardsticks, where the loop has one."""
    kernel.check(cell, cell_id="measured")
    return kernel.value("loop.step_yards")


def in_turn(plain, measured, rounds):
    """The share that each measured round adds."""
    plains, extras = [plain()], []
    for _ in range(rounds):
        steps = np.array(measured())
        plains.append(plain())
        extras.append(steps / np.mean(plains[-2:]) - 1)
    return np.transpose(extras)


def spread(extras):
    low, middle, high = 100 * np.quantile(extras, [0.25, 0.5, 0.75])
    digits = 1 if middle < 10 else 0
    return f"{middle:.{digits}f} % ({low:.{digits}f} to {high:.{digits}f})"


def our_row(kernel, name, args):
    cell, estimates = f"loop.train({args.seconds}, paced=True)", []
    settle = f"loop.train({EAGER_S}, paced=True); at_first, before = loop.step_yards, own_cost()"

    def measured():
        later = step_time(kernel, f"%%gpudiag\n{settle}\n{cell}\nafter = own_cost()")
        estimates.append(kernel.value("(after[0] - before[0]) / (after[1] - before[1])"))
        return kernel.value("at_first"), later

    kernel.check(f"%%gpudiag\nloop = Loop({name!r}); loop.train(0.3)", cell_id="measured")
    assert kernel.shown, "the live panel did not appear"
    at_first, extras = in_turn(lambda: step_time(kernel, cell), measured, args.rounds)
    title, target = LOOPS[name]
    return {
        "Loop": title,
        "On": place(kernel),
        "Step": f"{1000 * kernel.value('loop.step_s'):.2f} ms",
        f"First {EAGER_S:.0f} s": spread(at_first),
        "Afterwards": spread(extras),
        "Target": f"{100 * target:.0f} %",
        "Met": met(np.median(extras) <= target),
        "Own estimate": f"{100 * np.median(estimates):.1f} %",
    }


@contextmanager
def traceml_in(kernel):
    """TraceML needs a process to report to."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-c", "from traceml_ai.launcher.cli import main; main()"]
    command = [*launcher, "serve", "--aggregator-bind-host=127.0.0.1", f"--aggregator-port={port}"]
    environment = os.environ | {"PYTHONPATH": str(PEER_FOLDER)}
    with tempfile.TemporaryDirectory() as folder:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
        try:
            kernel.check(f"import traceml_ai; traceml_ai.init(aggregator_port={port}, on_missing_aggregator='raise')")
            yield
        finally:
            server.kill()
            server.wait()


def add_peers(rows, device, clean):
    """In a kernel of their own. What one leaves behind would slow its plain runs, so those stay in the clean kernel."""
    with kernel_on(device, PEER_FOLDER) as kernel, ExitStack() as stack:
        for peer in PEERS:
            if peer == "TraceML":
                stack.enter_context(traceml_in(kernel))
            for name, row in rows.items():
                cell = f"with peer({peer!r}) as around:\n    loop.train({PEER_SECONDS}, around)"
                for each in (kernel, clean):
                    each.check(f"loop = Loop({name!r}); loop.train(0.05)")
                plain = partial(step_time, clean, f"loop.train({PEER_SECONDS})")
                row[peer] = spread(in_turn(plain, partial(step_time, kernel, cell), PEER_ROUNDS))


def left_behind(kernel):
    """Must come before any other profiled cell in this kernel."""
    kernel.check("loop = Loop('tiny'); loop.train(0.1); traces(loop)")
    before = kernel.value("traces(loop)")
    kernel.check("%%gpudiag\nloop.train(1)")
    added = [now - then for now, then in zip(kernel.value("traces(loop)"), before)]
    result = "{} more function calls in 50 steps, {} threads, {} timers".format(*added)
    yield "Overhead after the cell", "none", result, max(added) <= 0


def load_time(kernel):
    load_s, woke = kernel.value("load_s, woke_cuda")
    result = f"{load_s:.2f} s; CUDA {'' if woke else 'not '}initialized"
    yield "`%load_ext`, with torch imported", "0.3 s; CUDA not initialized", result, load_s <= 0.3 and not woke


def added_syncs(kernel):
    if not simulator.present():
        return
    kernel.check("loop = Loop('tiny'); loop.train(0.1); loop.train(60, steps=3000)")
    plain = kernel.value("loop.syncs")
    kernel.check("%%gpudiag\nloop.train(60, steps=3000)")
    added = kernel.value("loop.syncs") - plain
    yield "GPU synchronizations added in 3,000 steps", "0", str(added), added == 0


def report_delay(kernel):
    delays = []
    kernel.check("loop = Loop('tiny')")
    for _ in range(3):
        kernel.check("%%gpudiag\nloop.train(1)")
        delays.append(kernel.value("time.perf_counter() - loop.ended_at"))
    yield "From the cell's end to the final report", "0.5 s", f"{max(delays):.2f} s, worst of 3", max(delays) <= 0.5


def kept_on_gpu(kernel):
    kernel.check("loop = Loop('long'); loop.train(0.1); del loop")
    before = kernel.value("gpu_bytes()")
    kernel.check("loop = Loop('long')")
    kernel.check("%%gpudiag -o run\nloop.train(0.3); made_here = Loop('long'); made_here.train(0.3)")
    kernel.check("del loop, made_here")
    kept = kernel.value("gpu_bytes()") - before
    yield "GPU memory kept alive by a finished run", "0", f"{kept} bytes", kept <= 0


def long_runs(kernel):
    """In a fresh kernel, so the libraries that the panel imports count too."""
    before_mb, costs = kernel.value("resident_mb()"), []
    for count in (100_000, 1_000_000):
        with patch.object(front_end, "PATIENCE_S", 600):
            kernel.check(f"%%gpudiag -o run\nduring_mb, update_s = many_steps({count})", cell_id="long")
        peak_mb, update_s, steps = kernel.value(
            "max(during_mb, resident_mb()), update_s, len(run.record.steps.seconds)"
        )
        exact = steps == count == kernel.value("sum(span.steps for span in run.record.spans)")
        result = f"{peak_mb - before_mb:.0f} MB; {steps:,} steps counted"
        yield (
            f"Added memory at {count:,} steps",
            "under 100 MB; exact totals",
            result,
            peak_mb - before_mb < 100 and exact,
        )
        costs.append(update_s)
    result = " and ".join(f"{1000 * cost:.1f} ms" for cost in costs)
    yield "One update at those two lengths", "flat (within 2×)", result, costs[1] < 2 * costs[0]


CHECKS = {
    "cpu": {"memory": long_runs},
    "gpu": {
        "load": load_time,
        "after": left_behind,
        "syncs": added_syncs,
        "report": report_delay,
        "gpu-memory": kept_on_gpu,
    },
}


def on_some_gpu():
    """Start again under the simulator if need be."""
    has_gpu = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if not simulator.present() and subprocess.run(has_gpu).returncode:
        again = [sys.executable, "-m", "benchmarks.overhead", *sys.argv[1:]]
        os.execv(sys.executable, [sys.executable, ROOT / "tests/simgpu/simgpu", *again])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--devices", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--rounds", type=int, default=7, help="measured runs of each loop (7)")
    parser.add_argument("--seconds", type=float, default=3, help="length of each run, after the first seconds (3)")
    parser.add_argument("--no-peers", action="store_true", help="skip the other profilers")
    args = parser.parse_args()
    if args.rounds < 2 or args.seconds <= 0:
        parser.error("a spread needs at least two rounds, of more than 0 seconds")
    if "gpu" in args.devices:
        on_some_gpu()
    names = [name for name in LOOPS if name in args.rows]
    if names and not args.no_peers and not PEER_FOLDER.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", PEER_FOLDER]
        subprocess.run([*pip, *PEER_PACKAGES], check=True)

    loops, others = [], []
    for device in args.devices:
        checks = [check for name, check in CHECKS[device].items() if name in args.rows]
        if not checks and not names:
            continue
        with kernel_on(device) as kernel:
            for what, target, result, good in (row for check in checks for row in check(kernel)):
                others.append({"": what, "On": place(kernel), "Target": target, "Measured": result, "Met": met(good)})
                print(*others[-1].values(), sep="; ", file=sys.stderr)
            rows = {}
            for name in names:
                rows[name] = our_row(kernel, name, args)
                print(*rows[name].values(), sep="; ", file=sys.stderr)
            if rows and not args.no_peers:
                add_peers(rows, device, kernel)
            loops += rows.values()
    print_table(loops)
    print_table(others)
    print(f"Medians (and quartiles) of {args.rounds} rounds of {args.seconds:g} s", end="")
    print("." if args.no_peers else f"; other profilers, {PEER_ROUNDS} rounds of {PEER_SECONDS} s.", end=" ")
    print(f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, torch {version('torch')}.")
    return any(row["Met"] != "yes" for row in loops + others)


if __name__ == "__main__":
    sys.exit(main())
