"""That a long run stays small, that starting and ending are quick, and that nothing is left running afterwards."""

import os
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks.overhead.steady import variables_for
from benchmarks.tables import met
from tests import simulator
from tests.notebook import front_end

ROOT = Path(__file__).resolve().parents[2]


def run_checks(device):
    """Yield the table's rows, from a kernel that has imported nothing ahead."""
    checks = (
        [long_runs]
        if device == "cpu"
        else [load_time, left_behind, start_delay, added_syncs, report_delay, kept_on_gpu]
    )
    variables = variables_for(device)
    if simulator.present():
        variables = variables | {"SIMGPU_STATE": simulator.new_card()}
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, variables),
        front_end.started(Path(folder), ROOT) as kernel,
    ):
        kernel.check("import time, torch")
        kernel.check("began = time.perf_counter()\n%load_ext nbgpudiag\nload_s = time.perf_counter() - began")
        kernel.check("woke_cuda = torch.cuda.is_initialized()")
        kernel.check("from benchmarks.overhead.loops import *\nfrom benchmarks.overhead.readings import *")
        place = kernel.value("describe_device()")
        for check in checks:
            for what, target, result, is_met in check(kernel):
                yield {"": what, "On": place, "Target": target, "Measured": result, "Met": met(is_met)}


def left_behind(kernel):
    """Must come before any other profiled cell in this kernel."""
    kernel.check("loop = make_loop('tiny'); traces(loop)")
    before = kernel.value("traces(loop)")
    kernel.check("%%gpudiag\nrun_steps(loop.steps(), 1000)")
    added = [now - then for now, then in zip(kernel.value("traces(loop)"), before)]
    result = "{} more function calls in 50 steps, {} threads, {} timers".format(*added)
    yield "Overhead after the cell", "none", result, max(added) <= 0


def load_time(kernel):
    load_s, woke = kernel.value("load_s, woke_cuda")
    result = f"{load_s:.2f} s; CUDA {'' if woke else 'not '}initialized"
    yield "`%load_ext`, with torch imported", "0.3 s; CUDA not initialized", result, load_s <= 0.3 and not woke


def start_delay(kernel):
    delays = []
    for _ in range(3):
        kernel.check("sent_at = time.perf_counter()")
        kernel.check("%%gpudiag\nbegan_at = time.perf_counter(); run_steps(loop.steps(), 10)")
        delays.append(kernel.value("began_at - sent_at"))
    yield "From running the cell to its first line", "0.5 s", f"{max(delays):.2f} s, worst of 3", max(delays) <= 0.5


def added_syncs(kernel):
    if not simulator.present():
        return
    kernel.check("loop = make_loop('tiny')")
    plain = kernel.value("count_syncs(loop, 3000)")
    kernel.check("%%gpudiag\nsyncs = count_syncs(loop, 3000)")
    added = kernel.value("syncs") - plain
    yield "GPU synchronizations added in 3,000 steps", "0", str(added), added == 0


def report_delay(kernel):
    delays = []
    kernel.check("loop = make_loop('tiny')")
    for _ in range(3):
        kernel.check("%%gpudiag\nrun_steps(loop.steps(), 1000); ended_at = time.perf_counter()")
        delays.append(kernel.value("time.perf_counter() - ended_at"))
    yield "From the cell's end to the final report", "0.5 s", f"{max(delays):.2f} s, worst of 3", max(delays) <= 0.5


def kept_on_gpu(kernel):
    kernel.check("loop = make_loop('long'); del loop")
    before = kernel.value("gpu_bytes()")
    kernel.check("loop = make_loop('long')")
    kernel.check("%%gpudiag -o run\nrun_steps(loop.steps(), 30); made_here = make_loop('long')")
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
