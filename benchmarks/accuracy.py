"""Phases, utilization and findings against loops of known timing, on real time. Prints Markdown.

    tests/simgpu/simgpu python -m benchmarks.accuracy [PART...]

Fails if a figure is off. Use an idle machine: the tests hold only what stays true on a busy one.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils.data import DataLoader

import nbgpudiag
from benchmarks.tables import met, print_table
from tests import simulator, slowfs
from tests.measure import kernel_loops, pipelines
from tests.measure.kernel_loops import BACKWARD_S, FORWARD_S, KERNELS_S, LOADING_S
from tests.scale import ddp
from tests.under_load import join_profiler_threads

# The self-test allows the same, so a result here compares with one from a real card.
PHASE_TOLERANCE = 0.03
UTILIZATION_TOLERANCE = 0.05
THROUGHPUT_TOLERANCE = 0.05  # relative; a real card's clock varies by a few per cent
STEPS = 80  # 1.5 s of kernels, or seven of NVML's periods
TIME_LIMIT_S = 600  # only a hang takes this long
FIRST_FINDINGS = {
    "hot": "throttled",
    "at its power cap": "gpu-bound",
    "lowered power limit": "throttled",
    "container": "gpu-bound",
    "busy neighbour": "shared-gpu",
    "idle neighbour": "gpu-bound",
    "busy neighbour in a container": "shared-gpu",
    "idle neighbour in a container": "gpu-bound",
}


class Check(NamedTuple):
    """One figure of a run beside its truth."""

    figure: str
    measured: str
    truth: str
    holds: bool


def check_share(figure, measured, truth, tolerance=PHASE_TOLERANCE):
    expected = f"{100 * truth:.1f} ± {100 * tolerance:.0f} %"
    if measured is None:
        return Check(figure, "n/a", expected, holds=False)
    return Check(figure, f"{100 * measured:.1f} %", expected, abs(measured - truth) <= tolerance)


def check_shares(run, **seconds):
    """Each phase and the utilization of a kernel loop. `seconds` is the truth, by phase, apart from the kernels."""
    steps = len(run.steps)
    truth = {"forward": steps * FORWARD_S, "backward": steps * BACKWARD_S, "sync": 0.0, **seconds}
    checks = [check_share(phase, run.phases.share[phase], truth[phase] / run.wall_s) for phase in truth]
    busy = steps * KERNELS_S / run.wall_s
    return [*checks, check_share("utilization", run.gpu_utilization, busy, UTILIZATION_TOLERANCE)]


def check_throughput(run):
    truth = 1 / KERNELS_S
    holds = abs(run.throughput / truth - 1) <= THROUGHPUT_TOLERANCE
    return Check("samples/s", f"{run.throughput:.1f}", f"{truth:.1f} ± {THROUGHPUT_TOLERANCE * truth:.1f}", holds)


def check_findings(run, *ids):
    """The run has exactly these findings, in this order."""
    found = tuple(finding.id for finding in run.findings)
    return Check("findings", ", ".join(found), ", ".join(ids), found == ids)


def first_finding(run):
    """Loops that test loaders and ranks train on the CPU by design, so a card that they leave idle is passed over."""
    others = [finding for finding in run.findings if finding.id != "gpu-unused"]
    return (others or run.findings)[0]


def check_first(run, expected_id, *, line=None, title=None):
    """The first finding's id, and text that its line and its title contain."""
    first = first_finding(run)
    checks = [Check("first finding", first.id, expected_id, first.id == expected_id)]
    if line:
        source = first.location.source if first.location else "n/a"
        checks.append(Check("its line", f"`{source}`", f"has `{line}`", line in source))
    if title:
        checks.append(Check("its title", first.title, f"has `{title}`", title in first.title))
    return checks


def train_one_step_a_second(steps, kernel_s):
    model = kernel_loops.Model()
    with nbgpudiag.profile() as session:
        began = time.perf_counter()
        for second in range(1, steps + 1):
            kernel_loops.launch_kernel(kernel_s)
            model(None).backward()
            time.sleep(max(0, began + second - time.perf_counter()))
    return session.run


def judge_phases():
    run = kernel_loops.train(item=False, steps=STEPS, loading_s=LOADING_S).run
    yield "Loading behind kernels", [*check_shares(run, data=0), check_throughput(run), *check_first(run, "gpu-bound")]

    run, fetching_s = kernel_loops.train(item=True, steps=STEPS, loading_s=LOADING_S)
    checks = [*check_shares(run, data=fetching_s), check_findings(run, "slow-loading", "sync-stall")]
    yield "`item()` exposes loading", checks

    run = kernel_loops.train(item=True, steps=STEPS).run
    yield "`item()` only waits for kernels", [check_findings(run, "gpu-bound")]

    run = kernel_loops.train(item=True, steps=120, after=kernel_loops.pause_at(97)).run
    yield "One pause of 0.8 s", [*check_shares(run, other=0.8), *check_first(run, "host-code", line="sleep(0.8)")]

    run = kernel_loops.train(item=True, steps=30, after=lambda _: kernel_loops.launch_kernel(0.05)).run
    other = check_share("other", run.phases.share["other"], 30 * 0.05 / run.wall_s)
    yield "Kernels outside the model", [other, *check_first(run, "gpu-bound")]

    # Readings at a fixed period would meet the same moment of every step.
    run = train_one_step_a_second(steps=10, kernel_s=0.2)
    yield "One step a second", [check_share("utilization", run.gpu_utilization, 0.2 + KERNELS_S, UTILIZATION_TOLERANCE)]


def train_on_card(variables, **options):
    """`kernel_loops.train` with these variables of the simulator set."""
    join_profiler_threads()
    with mock.patch.dict(os.environ, variables):
        trained = kernel_loops.train(steps=STEPS, **options)
        join_profiler_threads()
    return trained


def judge_cards():
    for fault in ("mig", "missing", "lost"):
        run, fetching_s = train_on_card({"SIMGPU_NVML": fault}, item=True, loading_s=LOADING_S)
        yield f"NVML: {fault}", check_shares(run, data=fetching_s)
    for name, variables in kernel_loops.ODD_CARDS.items():
        yield f"Card: {name}", check_first(train_on_card(variables, item=False).run, FIRST_FINDINGS[name])


def judge_loading():
    run = pipelines.train(DataLoader(pipelines.Rows(pipelines.costly), 4))
    yield "A costly line", check_first(run, "slow-loading", line="number * number")

    for method in ("fork", "spawn", "forkserver"):
        loader = DataLoader(pipelines.Rows(pipelines.costly), 4, num_workers=1, multiprocessing_context=method)
        yield f"A costly line, `{method}`", check_first(pipelines.train(loader), "slow-loading", line="number * number")

    run = pipelines.train(DataLoader(pipelines.blurred_pictures(), 2))
    yield "A costly transform", check_first(run, "slow-loading", title="GaussianBlur")

    loader = DataLoader(pipelines.Rows(torch.tensor, 4), 2, num_workers=1, worker_init_fn=lambda _: time.sleep(0.1))
    yield "Workers that start slowly", check_first(pipelines.train(loader, epochs=10), "worker-restarts")

    def sleep(index):
        time.sleep(0.005)
        return index

    run = pipelines.train(DataLoader(pipelines.Rows(sleep, 80), 2))
    yield "A data set that sleeps", check_first(run, "slow-loading", line="sleep(0.005)")


@contextmanager
def slow_mount(folder, ms, read_ms=0):
    with tempfile.TemporaryDirectory() as mountpoint, slowfs.mounted(folder, mountpoint, ms, read_ms=read_ms) as mount:
        yield mount


def judge_storage():
    with tempfile.TemporaryDirectory() as folder:
        files = pipelines.write_files(Path(folder, "data"))
        for kind, workers in pipelines.READERS:
            with slow_mount(files, pipelines.MOUNT_DELAY_MS, kind.read_ms) as mount:
                run = pipelines.train(DataLoader(kind(mount), 2, num_workers=workers))
            yield f"`{kind.__name__}` on a slow mount, {workers} workers", check_first(run, "slow-storage")

        def compute_and_read(_):
            pipelines.spin(0.015)
            return len((mount / "0.png").read_bytes())

        with slow_mount(files, 0) as mount:
            run = pipelines.train(DataLoader(pipelines.Rows(compute_and_read, 40), 2))
        yield "Computing on files from a mount", check_first(run, "slow-loading")


def train_two_ranks(fault):
    with tempfile.TemporaryDirectory() as folder, ddp.reserved_port() as port:
        runs = Path(folder, "runs")
        command = [*ddp.torchrun(port), *ddp.ddp_job("--save", runs, fault=fault)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIME_LIMIT_S)
        if done.returncode:
            raise RuntimeError(f"torchrun failed:\n{done.stderr}")
        return nbgpudiag.load(runs)


def judge_ranks():
    for fault, line in {"code": "slow logging", "data": "slow reading", "buffers": "slow logging"}.items():
        yield f"A slow rank: {fault}", check_first(train_two_ranks(fault), "straggler", line=line, title="rank 1")
    found = [finding.id for finding in train_two_ranks(None).findings]
    yield "Even ranks", [Check("findings", ", ".join(found), "no straggler", "straggler" not in found)]


# Each part yields the name of a loop and its checks.
PARTS = {
    "phases": judge_phases,
    "cards": judge_cards,
    "loading": judge_loading,
    "storage": judge_storage,
    "ranks": judge_ranks,
}


def missing_for(part):
    """What this machine lacks to run the part, or None."""
    if part == "phases" and not torch.cuda.is_available():
        return "a GPU"
    if part == "cards" and not simulator.present():
        return "the simulated GPU"
    if part == "storage" and not slowfs.usable():
        return "FUSE"
    return None


def table_row(loop, check):
    return {
        "Loop": loop,
        "Figure": check.figure,
        "Measured": check.measured,
        "Truth": check.truth,
        "Met": met(check.holds),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"no such part: {', '.join(unknown)}")

    results = []
    for part in parts:
        if missing := missing_for(part):
            print(f"Skipped `{part}`, which needs {missing}.\n")
            continue
        judged = [(loop, check) for loop, checks in PARTS[part]() for check in checks]
        print_table([table_row(loop, check) for loop, check in judged])
        results += [check.holds for _, check in judged]
    print(f"{results.count(True)} of {len(results)} figures hold")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
