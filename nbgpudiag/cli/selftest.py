"""`python -m nbgpudiag --self-test`: measure loops whose timing is known, on this machine's own GPU."""

from __future__ import annotations

import platform
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from time import perf_counter

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from nbgpudiag.api import profile
from nbgpudiag.reading import load
from nbgpudiag.record.units import UNKNOWN, counted, percent
from nbgpudiag.run import Run
from nbgpudiag.traces.capture import Capture

PHASE_TOLERANCE, UTILIZATION_TOLERANCE = 0.03, 0.05  # the accuracy that the manual claims
UTILIZATION = "GPU utilization"
TRACED_STEPS, OVERHEAD_ROUNDS = 20, 7

Shares = dict[str, float | None]


@dataclass(frozen=True)
class Plan:
    """One step's seconds of loading, and of kernels in each pass."""

    name: str
    load_s: float
    forward_s: float
    backward_s: float
    item: bool  # the loop waits for each step's loss, so loading cannot hide behind kernels


PLANS = (
    Plan("Loading, then kernels", 0.008, 0.006, 0.012, item=True),
    Plan("Loading beside kernels", 0.008, 0.006, 0.012, item=False),
    Plan("Starved by loading", 0.040, 0.003, 0.006, item=True),
)


def _spin(seconds: float) -> float:
    began = perf_counter()
    while (spent_s := perf_counter() - began) < seconds:
        pass
    return spent_s


def _cycles_per_second() -> float:
    """How fast `torch.cuda._sleep` counts. The first tries bring an idle card's clock up."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    rates, cycles = [], 50_000_000
    for _ in range(8):
        start.record()
        torch.cuda._sleep(cycles)
        end.record()
        end.synchronize()
        rates.append(cycles / (start.elapsed_time(end) / 1000))
    return float(statistics.median(rates[3:]))


class KnownLoop(torch.nn.Module, Dataset[torch.Tensor]):
    """A data set and a model in one, which keeps count of the time that it really spends."""

    def __init__(self, plan: Plan, device: str, steps: int) -> None:
        super().__init__()
        self.plan, self.device, self.steps = plan, device, steps
        self.weight = torch.nn.Parameter(torch.ones(4, device=device))
        self.weight.register_hook(lambda _: self._work("backward", plan.backward_s))
        self.spent_s = dict.fromkeys(("data", "forward", "backward"), 0.0)
        self._rate = _cycles_per_second() if device == "cuda" else None
        self._row = torch.ones(1, 4, device=device)

    def _work(self, phase: str, seconds: float) -> None:
        if self._rate:
            torch.cuda._sleep(int(seconds * self._rate))
        self.spent_s[phase] += seconds if self._rate else _spin(seconds)

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, index: int) -> torch.Tensor:
        _spin(self.plan.load_s)
        return self._row

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        product = x * self.weight
        self._work("forward", self.plan.forward_s)
        return product.sum()

    def fit(self, between_steps: Callable[[], None] = lambda: None) -> None:
        asked_at = perf_counter()
        for x in DataLoader(self, batch_size=None):
            self.spent_s["data"] += perf_counter() - asked_at
            loss = self(x)
            loss.backward()
            if self.plan.item:
                loss.item()
            between_steps()
            asked_at = perf_counter()

    def truth(self, wall_s: float) -> Shares:
        shares = {phase: seconds / wall_s for phase, seconds in self.spent_s.items()}
        if not self._rate:
            return {**shares}
        busy = shares["forward"] + shares["backward"]
        return {**shares, "data": shares["data"] if self.plan.item else 1 - busy, UTILIZATION: busy}


def _shares(run: Run) -> Shares:
    return {**{str(phase): share for phase, share in run.phases["share"].items()}, UTILIZATION: run.gpu_utilization}


def _traced(plan: Plan, device: str, notes: dict[str, str]) -> Shares:
    """The same loop as `torch.profiler` sees it, or nothing where that does not work."""
    loop = KnownLoop(plan, device, TRACED_STEPS)
    try:
        with Capture(device == "cuda") as capture, tempfile.TemporaryDirectory() as folder:
            loop.fit(capture.turn)
            kernels, trace = capture.finish()
            if device == "cuda" and kernels.missing:
                notes.setdefault("profiler", kernels.missing)
                return {}
            path = Path(folder, "trace.json.gz")
            path.write_bytes(trace)
            return _shares(load(path))
    except Exception as error:
        notes.setdefault("profiler", f"torch.profiler failed ({type(error).__name__}: {error}).")
        return {}


def _overhead(device: str, seconds: float) -> str:
    """On a step so small that nothing hides the cost: plain and measured rounds in turn."""
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)).to(device)
    optimizer, loader = torch.optim.Adam(model.parameters()), DataLoader(TensorDataset(torch.ones(3200, 64)), 32)

    def step_s() -> float:
        began, steps = perf_counter(), 0
        while perf_counter() - began < seconds:
            for (x,) in loader:
                optimizer.zero_grad()
                model(x.to(device)).mean().backward()
                optimizer.step()
                steps += 1
        return (perf_counter() - began) / steps

    plain, extra = [step_s()], []
    for _ in range(OVERHEAD_ROUNDS):
        with profile():
            measured = step_s()
        plain.append(step_s())
        extra.append(measured / statistics.mean(plain[-2:]) - 1)
    low, middle, high = statistics.quantiles(extra)
    on = f"Overhead on a step of {1000 * statistics.median(plain):.2f} ms"
    return f"{on}: {100 * middle:.1f} % (quartiles {100 * low:.1f} to {100 * high:.1f}, {OVERHEAD_ROUNDS} rounds)."


def _rows(loop: KnownLoop, run: Run, traced: Shares) -> Iterator[tuple[str, ...]]:
    steps, measured = int(run.steps["training"].sum()), _shares(run)
    yield "steps", str(loop.steps), str(steps), UNKNOWN, "ok" if steps == loop.steps else "WRONG"
    for name, true in loop.truth(run.wall_s).items():
        tolerance, got = UTILIZATION_TOLERANCE if name == UTILIZATION else PHASE_TOLERANCE, measured[name]
        result = "unknown" if got is None or true is None else "ok" if abs(got - true) <= tolerance else "WRONG"
        if name == UTILIZATION and run.record.utilization_estimated:
            name += ", estimated"
        yield name, percent(true), percent(got), percent(traced.get(name.partition(",")[0])), result


def _about(run: Run) -> str:
    record = run.record
    cards = [f"{card.name}{' (MIG)' * card.mig}" for card in record.cards if card.in_use] or ["no GPU"]
    software = {"nbgpudiag": version("nbgpudiag"), **record.machine.versions}
    cores = counted(record.machine.cores, "usable core") if record.machine.cores else "cores unknown"
    return ", ".join([*cards, cores, platform.platform(), *map(" ".join, software.items())])


def main(seconds: float = 5.0) -> int:
    """Print a Markdown report. Each loop runs for about `seconds`. Returns 1 if a figure is out of tolerance."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"Testing on the {'GPU' if device == 'cuda' else 'CPU'}; this takes about a minute.\n", flush=True)
    measured: list[tuple[KnownLoop, Run]] = []
    for plan in PLANS:
        KnownLoop(plan, device, 3).fit()  # loads the kernels
        loop = KnownLoop(plan, device, max(8, int(seconds / (plan.load_s + plan.forward_s + plan.backward_s))))
        with profile() as session:
            loop.fit()
        measured.append((loop, session.run))
    overhead = _overhead(device, seconds / 4)
    notes = {note: note for _, run in measured for note in run.record.notes}
    # The profiler comes last, since it can slow the process for good.
    rows = [
        (loop.plan.name, *row) for loop, run in measured for row in _rows(loop, run, _traced(loop.plan, device, notes))
    ]

    print(_about(measured[0][1]), end="\n\n")
    table = [("Loop", "Figure", "True", "nbgpudiag", "torch.profiler", "Result"), *rows]
    widths = [max(map(len, column)) for column in zip(*table)]
    for row in (table[0], tuple("-" * width for width in widths), *rows):
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths)), "|")
    wrong = sum(row[-1] == "WRONG" for row in rows)
    limits = f"{100 * PHASE_TOLERANCE:.0f} points for a phase, {100 * UTILIZATION_TOLERANCE:.0f} for utilization"
    verdict = f"All known figures are within tolerance ({limits})."
    if wrong:
        verdict = (
            f"{counted(wrong, 'figure')} out of tolerance ({limits}). If the machine was idle, please report this."
        )
    print("", overhead, *notes.values(), verdict, sep="\n")
    return int(wrong > 0)
