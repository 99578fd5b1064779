"""`python -m nbgpudiag --self-test`: measuring loops whose timing is known, on this machine's own GPU."""

from __future__ import annotations

import tempfile
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, TensorDataset

from nbgpudiag.api import profile
from nbgpudiag.cli import selftest_report
from nbgpudiag.cli.known_loops import LOOP_TIMINGS, UTILIZATION, KnownLoop, LoopTiming
from nbgpudiag.cli.selftest_report import LoopFigures, OverheadRounds, Shares
from nbgpudiag.errors import describe_error
from nbgpudiag.reading import load
from nbgpudiag.record.model import Record
from nbgpudiag.run import Run
from nbgpudiag.traces.capture import Capture

_WARM_UP_STEPS = 3  # unmeasured, to load the kernels
_MIN_STEPS = 8  # so that even the shortest test has steps after the run's warm-up
_TRACED_STEPS = 20  # the profiler sees every step, so a few are enough
_OVERHEAD_ROUNDS = 7  # each quartile of seven values is one of them
_OVERHEAD_ROUND_SHARE = 0.25  # of a known loop's time, so that all rounds take about as long as the known loops


class SelfTestResults(NamedTuple):
    """All that the self-test measured."""

    loops: list[LoopFigures]
    overhead: OverheadRounds
    notes: list[str]
    record: Record  # any loop's, for its description of the machine


class _MeasuredLoop(NamedTuple):
    loop: KnownLoop
    run: Run


class _TracedShares(NamedTuple):
    shares: Shares
    reason_if_empty: str | None = None


def main(seconds: float = 5.0) -> int:
    """Print a Markdown report. Each loop runs for about `seconds`. Returns 1 if a figure is out of tolerance."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor = "GPU" if device == "cuda" else "CPU"
    print(f"Testing on the {processor}; this takes about a minute.\n", flush=True)
    results = measure_machine(device, seconds)

    rows = []
    for loop in results.loops:
        rows += selftest_report.judge_loop(loop)
    wrong_count = selftest_report.count_wrong(rows)
    print(selftest_report.describe_machine(results.record), end="\n\n")
    print(selftest_report.format_figures(rows), end="\n\n")
    print(selftest_report.describe_overhead(results.overhead))
    for note in results.notes:
        print(note)
    print(selftest_report.describe_verdict(wrong_count))
    return 1 if wrong_count else 0


def measure_machine(device: str, seconds: float) -> SelfTestResults:
    """Measure each known loop for about `seconds`, then the overhead, and then trace each loop."""
    measured = [_measure_loop(timing, device, seconds) for timing in LOOP_TIMINGS]
    overhead = _time_overhead(device, seconds * _OVERHEAD_ROUND_SHARE)
    # The profiler comes last, since it can slow the process for good.
    traced = [_trace_loop(timing, device) for timing in LOOP_TIMINGS]

    loops = []
    notes: list[str] = []
    for (loop, run), trace in zip(measured, traced):
        figures = LoopFigures(
            name=loop.timing.name,
            true_steps=loop.steps,
            measured_steps=int(run.steps["training"].sum()),
            true=loop.true_shares(run.wall_s),
            measured=_shares_of(run),
            traced=trace.shares,
            utilization_estimated=run.record.utilization_estimated,
        )
        loops.append(figures)
        notes += run.record.notes
    trace_failures = [trace.reason_if_empty for trace in traced if trace.reason_if_empty]
    if trace_failures:
        notes.append(trace_failures[0])
    distinct_notes = list(dict.fromkeys(notes))
    return SelfTestResults(loops, overhead, distinct_notes, measured[0].run.record)


def _measure_loop(timing: LoopTiming, device: str, seconds: float) -> _MeasuredLoop:
    KnownLoop(timing, device, _WARM_UP_STEPS).fit()
    steps = max(_MIN_STEPS, int(seconds / timing.step_s))
    loop = KnownLoop(timing, device, steps)
    with profile() as session:
        loop.fit()
    return _MeasuredLoop(loop, session.run)


def _trace_loop(timing: LoopTiming, device: str) -> _TracedShares:
    """Return a loop's shares as `torch.profiler` sees them, or the reason why it sees none."""
    on_gpu = device == "cuda"
    loop = KnownLoop(timing, device, _TRACED_STEPS)
    try:
        with Capture(on_gpu) as capture, tempfile.TemporaryDirectory() as folder:
            loop.fit(after_step=capture.turn)
            kernels, gzipped_trace = capture.finish()
            if on_gpu and kernels.missing:
                return _TracedShares({}, kernels.missing)
            path = Path(folder, "trace.json.gz")
            path.write_bytes(gzipped_trace)
            return _TracedShares(_shares_of(load(path)))
    except Exception as error:
        return _TracedShares({}, f"torch.profiler failed ({describe_error(error)}).")


def _shares_of(run: Run) -> Shares:
    shares = {str(phase): share for phase, share in run.phases["share"].items()}
    return {**shares, UTILIZATION: run.gpu_utilization}


def _time_overhead(device: str, round_s: float) -> OverheadRounds:
    """Time plain and measured rounds in turn, on a step so small that nothing hides the cost of measuring."""
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(TensorDataset(torch.ones(3200, 64)), batch_size=32)

    def time_a_step() -> float:
        started_at = perf_counter()
        steps = 0
        while True:
            for (batch,) in loader:
                optimizer.zero_grad()
                model(batch.to(device)).mean().backward()
                optimizer.step()
                steps += 1
            elapsed_s = perf_counter() - started_at
            if elapsed_s >= round_s:
                return elapsed_s / steps

    plain_s = [time_a_step()]
    measured_s = []
    for _ in range(_OVERHEAD_ROUNDS):
        with profile():
            measured_s.append(time_a_step())
        plain_s.append(time_a_step())
    return OverheadRounds(plain_s, measured_s)
