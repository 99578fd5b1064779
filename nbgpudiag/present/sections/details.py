"""The details that are folded below the verdict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nbgpudiag.present.sections import kernels, ranks
from nbgpudiag.present.summary import VISIBLE_SHARE
from nbgpudiag.present.tables import Bar, Code, Table
from nbgpudiag.record.model import LineSample, Loader, Location, Record
from nbgpudiag.record.results import Report
from nbgpudiag.record.totals import add_up
from nbgpudiag.record.units import UNKNOWN, counted, duration, number, percent, size

MOST_LINES = 20
MOST_ROWS = 8
CONTEXT_LINES = 2
ACTIVITIES = {
    "": "your own code",
    "read": "reading files",
    "decode": "decoding",
    "collate": "stacking samples into a batch",
    "pin": "pinning memory",
    "index": "picking rows",
    "sampler": "choosing the order",
    "network": "waiting for the network",
    "start workers": "starting workers",
    "wait for workers": "waiting for workers",
}


@dataclass(frozen=True)
class Fold:
    title: str
    tables: list[Table]
    prominent: bool = True  # open at first, and in the text report too


def folds(report: Report, sources: Mapping[str, str] | None = None) -> list[Fold]:
    """The folds that have something to show. `sources` maps a cell's name to its code, for the lines around."""
    record = report.record
    every = [
        Fold("Lines", _lines(record, sources or {}), prominent=False),
        Fold("Data pipeline", _pipeline(record), prominent=False),
        Fold("Kernels", kernels.tables(report)),
        Fold("Ranks", ranks.tables(report)),
        Fold("Machine", _machine(record), prominent=False),
    ]
    return [fold for fold in every if fold.tables]


def busiest_lines(samples: Iterable[LineSample], most: int) -> dict[Location, dict[str, float]]:
    """Seconds by phase for each line, most first."""
    lines: dict[Location, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for sample in samples:
        if sample.location:
            lines[sample.location][sample.phase] += sample.seconds
    return dict(sorted(lines.items(), key=lambda item: -sum(item[1].values()))[:most])


def _bar(seconds: Mapping[str, float], whole_s: float) -> Bar:
    total = sum(seconds.values())
    shares = {phase: part / whole_s for phase, part in seconds.items()} if whole_s else {}
    return Bar(f"{duration(total)} · {percent(sum(shares.values()))}", shares)


def _lines(record: Record, sources: Mapping[str, str]) -> list[Table]:
    tables = []
    for in_workers in (False, True):
        samples = [sample for sample in record.samples if sample.worker == in_workers]
        whole_s = sum(sample.seconds for sample in samples) if in_workers else record.wall_s
        lines = busiest_lines(samples, MOST_ROWS if in_workers else MOST_LINES)
        lines = {at: seconds for at, seconds in lines.items() if sum(seconds.values()) >= VISIBLE_SHARE * whole_s}
        for file in dict.fromkeys(at.file for at in lines):
            timed = {at.line: (at.source, _bar(seconds, whole_s)) for at, seconds in lines.items() if at.file == file}
            title = f"{file}, in DataLoader workers" if in_workers else file
            tables.append(Table(title, ("Line", "Time", "Code"), _listing(timed, sources.get(file, ""))))
    if tables and record.on_gpu:
        note = "This is where Python spent its time. A line such as loss.item() also waits for earlier GPU work."
        tables.append(Table(note=note))
    return tables


def _listing(timed: Mapping[int, tuple[str, Bar]], source: str) -> list[tuple[str, Bar | str, Code]]:
    """The timed lines in order, among their neighbours where the source is at hand."""
    shown: dict[int, tuple[str, Bar | str]] = {
        line: (code, "")
        for line, code in enumerate(source.splitlines(), 1)
        if code.strip() and any(abs(line - near) <= CONTEXT_LINES for near in timed)
    }
    for line, (code, bar) in timed.items():
        around = shown.get(line, ("",))[0]
        shown[line] = (around if code.strip() in around else code, bar)
    return [(str(line), bar, Code(code[:160])) for line, (code, bar) in sorted(shown.items())]


def _pipeline(record: Record) -> list[Table]:
    tables = []
    for in_workers, title in (False, "Loading, in the main process"), (True, "Loading, in the workers"):
        samples = (sample for sample in record.samples if sample.loading and sample.worker == in_workers)
        seconds = add_up({sample.activity: sample.seconds} for sample in samples)
        ranked = sorted(seconds.items(), key=lambda item: -item[1])[:MOST_ROWS]
        rows = [(ACTIVITIES.get(name, name), _bar({"data": part}, sum(seconds.values()))) for name, part in ranked]
        if rows:
            tables.append(Table(title, rows=rows))
    tables += map(_loader, sorted(record.loaders, key=lambda loader: -loader.wait_s)[: 0 if record.from_trace else 4])
    if storage := record.storage:
        facts = {
            "Folder": Code(storage.folder),
            "Mount": storage.mount and Code(storage.mount),
            "File system": storage.kind and storage.kind + (", over the network" if storage.remote else ""),
            "Files a batch": storage.files_per_batch and number(storage.files_per_batch),
        }
        tables.append(_facts("Storage", facts))
    return tables


def _loader(loader: Loader) -> Table:
    names = ("batch_size", "num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
    settings = [f"{name}={getattr(loader, name)}" for name in names if getattr(loader, name) is not None]
    effort, busy = loader.effort, loader.worker_busy
    facts = {
        "Settings": Code(", ".join(settings)),
        "Read at": loader.used_at and str(loader.used_at),
        "Batches": f"{number(loader.batches)}" + (f" of {size(loader.batch_bytes)} each" if loader.batch_bytes else ""),
        "The loop waited": duration(loader.wait_s),
        "Starting workers": loader.num_workers and duration(loader.startup_s + loader.restart_s),
        "Making one batch": effort
        and effort.batches
        and f"{duration(effort.seconds / effort.batches)}, {duration(effort.cpu_s / effort.batches)} of it computing",
        "Workers busy": busy is not None and Bar(percent(busy), {"data": busy}),
    }
    note = "" if loader.workers_seen else "Its workers started before this run, so their work could not be seen."
    return _facts(f"{'Training loader' if loader.training else 'Loader'} of {loader.dataset}", facts, note)


def _machine(record: Record) -> list[Table]:
    machine, model = record.machine, record.model
    limit = f", limited by {machine.cores_limited_by} ({machine.host_cores or UNKNOWN} on the host)"
    traits = [
        model.parameters and counted(model.parameters, "parameter"),
        model.device and f"on {model.device}",
        model.autocast and "mixed precision",
        model.compiled and "compiled",
    ]
    facts = {
        "Model": ", ".join(str(trait) for trait in traits if trait),
        "CPU cores": number(machine.cores) + (limit if machine.cores_limited_by else ""),
        "PyTorch threads": machine.torch_threads and number(machine.torch_threads),
        "Paused by the quota": machine.throttled_s and duration(machine.throttled_s),
        "Free memory": size(machine.memory_free_bytes),
        "Free in /dev/shm": size(machine.shm_free_bytes),
        "Node-local folder": machine.local_folder and Code(machine.local_folder),
        "No CUDA": machine.no_cuda_reason,
        "Software": ", ".join(f"{name} {version}" for name, version in machine.versions.items()),
    }
    rows = []
    for card in record.cards:
        readings = [reading for reading in record.readings if reading.card == card.index]
        peaks = [
            f"{number(max(known))} {unit}" if (known := [v for r in readings if (v := getattr(r, name))]) else UNKNOWN
            for name, unit in (("power_w", "W"), ("temperature_c", "°C"), ("clock_mhz", "MHz"))
        ]
        name = card.name + (" (a MIG slice)" if card.mig else "")
        rows.append((str(card.index), name, "in use" if card.in_use else "idle", size(card.memory_bytes), *peaks))
    cards = Table("GPUs", ("GPU", "Name", "State", "Memory", "Peak power", "Temperature", "Clock"), rows)
    return [cards] * bool(rows) + [_facts("Host", facts)]


def _facts(title: str, facts: Mapping[str, object], note: str = "") -> Table:
    """Facts that are absent or do not apply are left out."""
    rows = [(name, value) for name, value in facts.items() if value and isinstance(value, str | Bar)]
    return Table(title, rows=rows, note=note)
